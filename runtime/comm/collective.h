#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "runtime/base/hash.h"

namespace cohort {

// The c10d store through which a set of processes find each other. It admits only those who have
// its token.
class Rendezvous {
 public:
  // `host` is this process's address as the others reach it. It listens there alone if that is a
  // loopback address.
  static absl::StatusOr<Rendezvous> Serve(const std::string& host, absl::Duration timeout,
                                          const std::string& token = RandomHex(16));
  static absl::StatusOr<Rendezvous> Join(const std::string& ticket, absl::Duration timeout);

  // Shares no key with any other name's.
  Rendezvous Within(const std::string& name) const;

  absl::Status Set(const std::string& key, const std::string& value) const;
  // Waits for the key.
  absl::StatusOr<std::string> Get(const std::string& key) const;

  const std::string& address() const { return address_; }
  // The address and the token, with a space between.
  std::string ticket() const { return address_ + " " + token_; }

 private:
  friend class Collective;
  struct Store;
  Rendezvous(std::shared_ptr<Store> store, std::string address, std::string token)
      : store_(std::move(store)), address_(std::move(address)), token_(std::move(token)) {}

  std::shared_ptr<Store> store_;
  std::string address_, token_;
};

// Sets the variables that NCCL needs, unless the user has. Call it before any thread starts.
void ConfigureNccl();

// A c10d group: NCCL for tensors on a GPU, and Gloo for those on a CPU.
class Collective {
 public:
  struct Options {
    int rank = 0;
    int size = 1;
    at::Device device = at::kCPU;
    std::string host;  // This process's address, as the others reach it.
    absl::Duration timeout = absl::Minutes(5);
  };

  // Every rank calls this at the same time.
  static absl::StatusOr<std::unique_ptr<Collective>> Create(const Rendezvous& rendezvous,
                                                            const Options& options);
  ~Collective();

  // In place. On a GPU these only order the current stream after the transfer.
  absl::Status Sum(const at::Tensor& tensor);
  absl::Status BroadcastFromFirst(const at::Tensor& tensor);

 private:
  struct Group;
  explicit Collective(std::unique_ptr<Group> group);

  const std::unique_ptr<Group> group_;
};

}  // namespace cohort
