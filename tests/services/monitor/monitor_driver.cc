// Runs a Monitor for the Python tests, which put it in states that a real job seldom reaches. It
// prints its port, and then obeys and acknowledges each "VERB JSON" line of its input.
// Arguments: ADDRESS TOKEN CERT KEY CLIENT_CA

#include <google/protobuf/util/json_util.h>

#include <iostream>
#include <mutex>

#include "runtime/base/files.h"
#include "runtime/base/status.h"
#include "services/monitor/monitor.h"

template <typename Message>
Message Read(const std::string& json) {
  Message message;
  COHORT_CHECK(google::protobuf::util::JsonStringToMessage(json, &message).ok());
  return message;
}

int main(int argc, char** argv) {
  namespace v1 = cohort::v1;
  COHORT_CHECK(argc == 6);
  std::mutex mutex;
  v1::ClusterStatus status;
  cohort::Monitor::Options options;
  options.http_address = argv[1];
  options.access = {
      .tls_cert = argv[3], .tls_key = argv[4], .tls_client_ca = argv[5], .token = argv[2]};
  options.machine.add_gpus()->set_bus_id("0000:3b:00.0");  // The fake driver's.
  options.status = [&] {
    const std::lock_guard lock(mutex);
    return status;
  };
  options.jobs = [](const std::string&) {
    return std::vector{
        Read<v1::Job>(R"({"id": "next-job", "spec": {"model": "<i>m</i>"}, "state": "QUEUED"})")};
  };
  const auto started = cohort::Monitor::Start(options);
  if (!started.ok()) {
    std::cerr << started.status().message() << "\n";
    return cohort::ExitCode(started.status());
  }
  cohort::Monitor& monitor = **started;
  std::cout << monitor.port() << std::endl;
  for (std::string verb, rest; std::cin >> verb && std::getline(std::cin, rest);) {
    if (verb == "begin") {
      v1::Job job;
      job.set_id("this-job");
      const v1::JobSpec& spec = *job.mutable_spec() = Read<v1::JobSpec>(rest);
      monitor.BeginJob(
          job, [folder = cohort::fs::path(spec.output_dir())](const std::string& html) {
            return folder.empty() ? absl::OkStatus()
                                  : cohort::WriteFileAtomically(folder / "report.html", html);
          });
    }
    if (verb == "event") monitor.Record("this-job", Read<v1::JobEvent>(rest));
    if (verb == "end") monitor.EndJob("this-job", absl::OkStatus());
    if (verb == "fail") monitor.EndJob("this-job", cohort::Fault(rest));
    if (verb == "status") {
      const std::lock_guard lock(mutex);
      status = Read<v1::ClusterStatus>(rest);
    }
    std::cout << "done" << std::endl;
  }
}
