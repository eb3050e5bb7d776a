#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cohort/v1/event.pb.h"
#include "cohort/v1/job.pb.h"
#include "learner/output/output_folder.h"
#include "runtime/base/json_fwd.h"
#include "runtime/base/subprocess.h"

namespace cohort {

// Sends a job's events to the trackers in its report_to. The job only appends them to a file. For
// each tracker a Python process follows that file, and keeps its place in it from run to run.
class Trackers {
 public:
  // Fails if Python lacks a tracker's library.
  static absl::Status Check(const v1::JobSpec& job, const std::string& python);

  // The arguments must outlive this. Nothing is written until the job has a step to report, so a
  // job that is refused leaves no run in a tracker.
  Trackers(const v1::JobSpec& job, OutputFolder& output, const std::string& python);

  void Record(const v1::JobEvent& event);
  // Gives the processes a little time to send the rest.
  void End(const absl::Status& status);

 private:
  absl::Status Begin();
  void Append(const Json& line);

  const v1::JobSpec& job_;
  OutputFolder& output_;
  const std::string python_;
  const std::string attempt_;  // Tells this end of the job from earlier ones in the file.
  bool begun_ = false;
  std::optional<File> events_;
  std::vector<std::unique_ptr<Subprocess>> senders_;  // In the order of report_to.
};

}  // namespace cohort
