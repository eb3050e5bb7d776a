#include "services/jobs/audience.h"

#include "runtime/base/child_output.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {

std::string ForOperator(const std::string& message) {
  const size_t quoted = message.find(" last error: ");
  if (quoted == std::string::npos) return message;
  return message.substr(0, quoted) + " last error is for the job's owner, in `cohort watch`";
}

absl::Status RunForOwner(const JobRunner& runner, const v1::Job& job, JobControl control) {
  ASSIGN_OR_RETURN(const auto output, ChildOutput::Open());
  const auto report = control.report;
  const auto report_printed = [&] {
    v1::JobEvent event;
    event.set_printed(output->Take());
    if (!event.printed().empty()) report(event);
  };
  control.python_output_fd = output->fd();
  control.report = [&](const v1::JobEvent& event) {
    report_printed();
    if (event.has_warning()) LogWarning(job.id(), ": ", ForOperator(event.warning()));
    if (event.has_phase()) LogInfo(job.id(), ": ", event.phase());
    report(event);
  };
  const absl::Status status = runner(job, control);
  report_printed();
  return status;
}

}  // namespace cohort
