#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "rewards/reward.h"

namespace cohort {

// One address of a reward server. Thread-safe.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  // One try. The scores are as the server gave them: their count and values are unchecked.
  //   kUnavailable         The server is out of reach.
  //   kDeadlineExceeded    No answer came in time.
  //   kInternal            The server failed, or its answer made no sense.
  //   kInvalidArgument     The server refused this request, and would again.
  //   kFailedPrecondition  It would refuse any: it is no reward server, or wants another token.
  virtual absl::StatusOr<v1::RewardOutcome> Call(const RewardGroup& group,
                                                 absl::Duration timeout) = 0;

  // Ends the calls under way, and all later ones.
  virtual void Cancel() = 0;
};

std::unique_ptr<Endpoint> MakeGrpcEndpoint(const v1::JobSpec& job, const v1::RewardSpec& spec,
                                           const std::string& address);

// For a server in OpenRLHF's format.
std::unique_ptr<Endpoint> MakeHttpEndpoint(const v1::RewardSpec& spec, const std::string& url);

}  // namespace cohort
