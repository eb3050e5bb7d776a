#include "runtime/rpc/transport.h"

#include <grpc/support/log.h>

#include <cstdlib>
#include <mutex>
#include <string>

#include "runtime/base/strings.h"

namespace cohort {

grpc::Status ToGrpc(const absl::Status& status) {
  // Clients take 8 KiB of trailers, and percent-encoding can triple the size.
  constexpr size_t kMaxBytes = 2400;
  return {static_cast<grpc::StatusCode>(status.code()), KeepEnds(status.message(), kMaxBytes)};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void QuietGrpcLog() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
  });
}

}  // namespace cohort
