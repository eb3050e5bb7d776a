#pragma once

#include <fcntl.h>
#include <unistd.h>

#include "runtime/base/files.h"
#include "runtime/base/hash.h"

namespace cohort {

// A file to append to, which has no name and so goes away however the process ends. It is in
// `folder` if that exists, and else in the temporary folder.
inline absl::StatusOr<File> OpenScratchFile(const fs::path& folder) {
  const fs::path path =
      (IsFolder(folder) ? folder : fs::temp_directory_path()) / (".cohort-rows-" + RandomHex(8));
  absl::StatusOr<File> file = File::Open(path, O_RDWR | O_CREAT | O_EXCL | O_APPEND);
  if (file.ok()) ::unlink(path.c_str());
  return file;
}

}  // namespace cohort
