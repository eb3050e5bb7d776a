#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "data/image/image.h"
#include "runtime/base/json_fwd.h"
#include "runtime/base/path_policy.h"

namespace cohort {

// An image that a row names or holds. Its errors are kInvalidArgument unless the disk fails.
class ImageSource {
 public:
  // Takes a path from `folder`, a data URI, base64, bytes, or an object with one of these in
  // `bytes`, `image`, `image_url`, `url` or `path`. Refuses a URL.
  static absl::StatusOr<ImageSource> Parse(const Json& value, const std::filesystem::path& folder,
                                           const PathPolicy& policy);

  // As MeasureImage. It reads only those pages of a file that it looks at.
  absl::StatusOr<ImageSize> Measure() const;
  // The file's bytes. May be called once.
  absl::StatusOr<std::string> TakeBytes();

  // Equal for the same file, or the same bytes in a row. Call it before TakeBytes.
  uint64_t Key() const;

  int64_t size() const { return size_; }
  // Empty if the row holds the bytes.
  const std::filesystem::path& path() const { return path_; }

 private:
  static ImageSource OfBytes(std::string bytes);
  static absl::StatusOr<ImageSource> OfText(absl::string_view text,
                                            const std::filesystem::path& folder,
                                            const PathPolicy& policy);

  std::filesystem::path path_;
  std::string bytes_;
  int64_t size_ = 0;
};

}  // namespace cohort
