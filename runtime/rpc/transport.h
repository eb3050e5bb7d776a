#pragma once

#include <grpcpp/support/status.h>

#include "absl/status/status.h"

// What gRPC servers and clients share.
namespace cohort {

// An assignment carries whole image files.
inline constexpr int kMaxMessageBytes = 512 << 20;

// Both ends ping, and close a connection whose peer stays silent. A cut link or a frozen process
// therefore fails its streams within the sum of the two.
inline constexpr int kKeepaliveIntervalMs = 10'000;
inline constexpr int kKeepaliveTimeoutMs = 20'000;

// Shortens a long message, which a client would otherwise drop together with its code.
grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

// gRPC logs failures that it also returns. This turns its log off unless $GRPC_VERBOSITY is set.
void QuietGrpcLog();

}  // namespace cohort
