#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "runtime/rpc/access.h"

namespace grpc {
class Channel;
}

namespace cohort {

// A channel that sends the token with every call. It connects at the first call, directly whatever
// the proxy variables say, and after a failure tries again at least once a second.
absl::StatusOr<std::shared_ptr<grpc::Channel>> MakeChannel(absl::string_view address,
                                                           const ClientAccess& access);

// Call this before trying again. gRPC moves a connection forward only while a thread waits on its
// channel, or else once in 5 s, and a call on a channel that is down fails without waiting. This
// waits on such a channel for a moment, and returns at once for any other.
void HelpReconnect(grpc::Channel& channel);

}  // namespace cohort
