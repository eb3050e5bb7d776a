#pragma once

#include <memory>
#include <string>

#include "absl/strings/string_view.h"
#include "cohort/v1/job.pb.h"

namespace grpc {
class Channel;
}

namespace cohort {

// To one address of a user's server, with the TLS settings of `spec`.
std::shared_ptr<grpc::Channel> Connect(const std::string& address, const v1::RewardSpec& spec);

// A server's words, made fit for one line of a log. A URL's query may hold a key, so it is left
// out.
std::string Quote(absl::string_view address, absl::string_view error);

}  // namespace cohort
