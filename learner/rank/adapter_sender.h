#pragma once

#include <map>
#include <memory>
#include <string>

#include "cohort/v1/rank.pb.h"
#include "runtime/comm/adapter_link.h"

namespace cohort {

// A rank's links to its workers. Each transfer has a thread of its own that nothing waits for, so a
// dead worker holds up neither the others nor the next step.
class AdapterSender {
 public:
  // `host` is this process's address, as workers reach it.
  explicit AdapterSender(std::string host) : host_(std::move(host)) {}
  ~AdapterSender() { CloseAll(); }

  // Puts a ticket for each worker into `result`.
  absl::Status Open(const v1::OpenLinks& request, v1::RankResult& result);
  // `adapter` must not change until each worker has answered or is given up.
  void Send(const v1::SendAdapter& request, const at::Tensor& adapter);
  void CloseAll();

 private:
  struct Link;

  const std::string host_;
  std::map<uint64_t, std::shared_ptr<Link>> links_;
};

}  // namespace cohort
