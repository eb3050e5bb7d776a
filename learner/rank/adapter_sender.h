#pragma once

#include <map>
#include <memory>
#include <string>

#include "cohort/v1/rank.pb.h"
#include "runtime/base/thread_pool.h"
#include "runtime/comm/adapter_link.h"

namespace cohort {

// A rank's links to its workers, for all its jobs. Those over NCCL take turns on one thread, so
// that the device sees one order of calls. Any other transfer has a thread of its own that nothing
// waits for.
class AdapterSender {
 public:
  // `host` is this process's address, as workers reach it.
  explicit AdapterSender(std::string host) : host_(std::move(host)) {}
  ~AdapterSender();

  // Puts a ticket for each worker into `result`.
  absl::Status Open(uint64_t job, const v1::OpenLinks& request, v1::RankResult& result);
  // `adapter` must not change until each worker has answered or is given up.
  void Send(uint64_t job, const v1::SendAdapter& request, const at::Tensor& adapter);
  void EndJob(uint64_t job);
  // Returns once no link has work on the GPU. Each of them has a deadline.
  void AwaitNccl();

 private:
  struct Link;

  void Close(std::shared_ptr<Link> link);

  const std::string host_;
  std::map<uint64_t, std::map<uint64_t, std::shared_ptr<Link>>> links_;  // By job and worker.
  ThreadPool nccl_{1};
};

}  // namespace cohort
