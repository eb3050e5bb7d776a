#pragma once

#include <fcntl.h>

#include <string>

#include "runtime/base/subprocess.h"
#include "tests/support/testing.h"

namespace cohort {

// Makes NAME.pem and NAME.key in `folder` with the openssl program. The certificate is for
// localhost and signs itself, so it also serves as its own authority.
inline void MakeCertificate(const fs::path& folder, const std::string& name) {
  const absl::StatusOr<File> quiet = File::Open("/dev/null", O_WRONLY);
  ASSERT_OK(quiet);
  const auto openssl =
      Subprocess::Start({.arguments = {"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt",
                                       "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=" + name,
                                       "-addext", "subjectAltName=DNS:localhost", "-keyout",
                                       folder / (name + ".key"), "-out", folder / (name + ".pem")},
                         .stderr_fd = quiet->fd()});
  ASSERT_OK(openssl);
  ASSERT_EQ((*openssl)->Wait(absl::Minutes(1)), 0);
}

}  // namespace cohort
