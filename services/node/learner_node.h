#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "learner/cluster/cluster.h"
#include "runtime/base/job_control.h"
#include "runtime/rpc/server.h"
#include "services/monitor/monitor.h"
#include "services/node/process.h"

namespace cohort {

// Rank 0: the cluster, the servers through which other ranks and local workers join it, and with
// `local_worker` a worker on a thread.
class LeaderNode {
 public:
  struct Options {
    RankEnvironment place;     // A master_port of 0 picks a free one.
    Cluster::Options cluster;  // Its ranks and rewards are filled in.
    bool local_worker = false;
    std::string python;  // The interpreter for Python rewards.
    std::string advertise_host = "127.0.0.1";
    std::string listen_host = "127.0.0.1";  // Of the server that workers join.
    // What the other ranks must have. Unset, it is worker_token().
    std::optional<std::string> secret;
  };

  // `process` must outlive the node. Does not wait for the other ranks.
  static absl::StatusOr<std::unique_ptr<LeaderNode>> Start(Process& process, Options options);
  ~LeaderNode();

  // Waits until all ranks have joined, and then closes the master port.
  absl::Status AwaitRanks(const std::function<bool()>& stop);

  Cluster& cluster() { return *cluster_; }
  int master_port() const { return master_port_; }
  // Where a worker on this machine joins, and the secret that it needs.
  std::string worker_address() const { return worker_server_->address().ToString(); }
  const std::string& worker_token() const { return worker_token_; }

  // Trains a job and shows it on `monitor`. Thread-safe.
  absl::Status Train(const v1::Job& job, JobControl control, Monitor& monitor);

 private:
  LeaderNode() = default;

  int master_port_ = 0;
  std::shared_ptr<const void> notice_;
  std::string python_;
  std::string worker_token_;
  std::unique_ptr<Cluster> cluster_;
  std::unique_ptr<RpcServer> rank_server_, worker_server_;
  std::jthread worker_;
};

// Every other rank, with its worker if it is colocated. Returns only an error in joining the
// leader; once joined, it ends the process.
absl::Status RunFollower(Process& process, const RankEnvironment& place, const std::string& host,
                         const std::string& secret, Monitor::Options monitor, bool quiet,
                         const std::function<std::function<bool()>()>& watch_signals);

}  // namespace cohort
