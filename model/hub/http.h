#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "model/hub/settings.h"

namespace cohort::hub {

struct Request {
  std::string path;  // After the endpoint, already escaped.
  bool head = false;
  int64_t from_byte = 0;
  absl::Duration timeout;  // For connecting, and for a transfer that has all but stopped.
  // Takes the body of a successful response, in pieces, with the response's code.
  std::function<absl::Status(int code, absl::string_view bytes)> receive;
  std::function<bool()> cancelled;
};

struct Response {
  // Takes a name in lower case. Empty if the header is absent.
  std::string Header(const std::string& name) const;
  // How long the server asks to be left alone, by Retry-After or by the hub's own RateLimit.
  std::optional<absl::Duration> RequestedWait() const;

  int code = 0;
  std::map<std::string, std::string> headers;
};

// Follows redirects, and sends the token to the endpoint's own origin alone. A HEAD request stops
// at the response that describes a large file. Any response is a success, whatever its code.
absl::StatusOr<Response> Send(const Settings& settings, const Request& request);

// Percent-encodes all but the unreserved characters and those in `keep`.
std::string Escape(absl::string_view text, absl::string_view keep = "");

}  // namespace cohort::hub
