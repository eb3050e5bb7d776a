#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cohort/v1/event.pb.h"
#include "cohort/v1/job_service.pb.h"
#include "cohort/v1/machine.pb.h"
#include "cohort/v1/status.pb.h"
#include "runtime/rpc/access.h"

namespace cohort {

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
    // These are called from any thread while the Monitor lives, `status` also from within Record.
    // They must not wait for a step.
    std::function<v1::ClusterStatus()> status;
    // The queue, if any, newest first: one user's part, or with "" all of it.
    std::function<std::vector<v1::Job>(const std::string& user)> jobs;
    std::function<v1::GetUsageResponse()> usage;
    std::function<int64_t()> last_failure;  // Of a job in the queue, in seconds since 1970, or 0.
    std::function<bool(const std::string& id)> is_deleted;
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
  void BeginJob(const v1::Job& job, SaveReport save = {});
  // A checkpoint also saves the report, and `resumed_from` reads the earlier steps from the
  // output folder.
  void Record(const std::string& id, const v1::JobEvent& event);
  // Saves the report.
  void EndJob(const std::string& id, const absl::Status& result);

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
