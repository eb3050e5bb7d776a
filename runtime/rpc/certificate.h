#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace cohort {

// The name that a certificate from MakeCertificate is for.
inline constexpr const char* kOwnServerName = "cohort";

// Both are PEM.
struct Certificate {
  std::string certificate;
  std::string key;
};

// A new self-signed certificate, for a server whose clients get it over a channel that they trust.
absl::StatusOr<Certificate> MakeCertificate();

}  // namespace cohort
