#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cohort/v1/event.pb.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/machine.pb.h"
#include "cohort/v1/status.pb.h"
#include "runtime/rpc/access.h"

namespace cohort {

// A row of the page's table of jobs.
struct JobSummary {
  std::string id;
  std::string model;
  std::string state;  // In lower case, such as "queued".
  int step = 0;
  int total_steps = 0;
  std::string name;  // Its run_name, if it has one.
};

// Shows what a process is doing: Prometheus metrics, health endpoints and a page, which is also
// saved as report.html. Thread-safe.
class Monitor {
 public:
  struct Options {
    // HOST:PORT, where port 0 picks a free one. Empty starts no server.
    std::string http_address;
    ServerAccess access;
    // "leader", "rank" (a learner other than the leader) or "worker".
    std::string role = "leader";
    // Both are called from any thread while the Monitor lives, `status` also from within Record.
    // They must not wait for a step.
    std::function<v1::ClusterStatus()> status;
    std::function<std::vector<JobSummary>()> jobs;  // The queue, if any, newest first.
    // From QuickChecks. Its GPUs and their links are read again at each scrape.
    v1::MachineReadings machine;
    // A process is stuck once it has made no progress for this long.
    absl::Duration stuck_after = absl::Minutes(15);
    absl::Duration stuck_loading_after = absl::Hours(2);
  };

  static absl::StatusOr<std::unique_ptr<Monitor>> Start(Options options);
  ~Monitor();

  using SaveReport = std::function<absl::Status(const std::string& html)>;

  // `save` is called from within Record and EndJob.
  void BeginJob(const std::string& id, const v1::JobSpec& spec, SaveReport save = {});
  // A checkpoint also saves the report, and `resumed_from` reads the earlier steps from the
  // output folder.
  void Record(const v1::JobEvent& event);
  // Saves the report.
  void EndJob(const absl::Status& result);

  // 0 without a server.
  int port() const;
  // Logs where the page is, and how to get in.
  void Announce() const;

 private:
  class Impl;
  explicit Monitor(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace cohort
