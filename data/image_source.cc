#include "data/image_source.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <climits>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "data/readers/row_reader.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// A file that is missing or forbidden is the row's fault.
absl::Status BlameRow(const absl::Status& status) {
  return ExitCode(status) == 2 ? InputError(status.message()) : status;
}

absl::StatusOr<File> OpenImageFile(const fs::path& path) {
  absl::StatusOr<File> file = File::Open(path, O_RDONLY | O_NONBLOCK);
  if (!file.ok()) return BlameRow(file.status());
  return file;
}

absl::StatusOr<std::string> DecodeBase64(absl::string_view text) {
  std::string bytes;
  if (absl::Base64Unescape(text, &bytes) || absl::WebSafeBase64Unescape(text, &bytes)) return bytes;
  return InputError("its base64 is invalid");
}

// Whether the text begins as one of the formats does in base64. The smallest files have 35 bytes.
bool LooksLikeBase64(absl::string_view text) {
  constexpr absl::string_view kStarts[] = {"/9j/",  "iVBORw", "UklGR", "R0lGOD",
                                           "SUkqA", "TU0AK",  "Qk"};
  return text.size() > 44 && !absl::StrContains(text, '.') &&
         std::ranges::any_of(kStarts, [&](auto start) { return absl::StartsWith(text, start); });
}

// The "https" of "https://example.com", or nothing.
absl::string_view Scheme(absl::string_view text) {
  const size_t end = text.substr(0, 16).find("://");
  const absl::string_view scheme = text.substr(0, end == absl::string_view::npos ? 0 : end);
  return std::ranges::all_of(scheme, absl::ascii_isalnum) ? scheme : "";
}

}  // namespace

ImageSource ImageSource::OfBytes(std::string bytes) {
  ImageSource source;
  source.size_ = std::ssize(bytes);
  source.bytes_ = std::move(bytes);
  return source;
}

absl::StatusOr<ImageSource> ImageSource::OfText(absl::string_view text, const fs::path& folder,
                                                const PathPolicy& policy) {
  text = absl::StripAsciiWhitespace(text);
  const bool is_uri = absl::StartsWithIgnoreCase(text, "data:");
  if (is_uri) {
    const size_t comma = text.find(',');
    if (comma == absl::string_view::npos || !absl::EndsWith(text.substr(0, comma), ";base64")) {
      return InputError("its data URI is not in base64");
    }
    text.remove_prefix(comma + 1);
  }
  if (is_uri || LooksLikeBase64(text)) {
    ASSIGN_OR_RETURN(std::string bytes, DecodeBase64(text));
    return OfBytes(std::move(bytes));
  }
  absl::ConsumePrefix(&text, "file://");
  // The rest of a URL may hold a secret, so it is not quoted.
  if (const absl::string_view scheme = Scheme(text); !scheme.empty()) {
    return InputError("it is a URL (", scheme,
                      "://...), and Cohort fetches none. Download it and give its path.");
  }
  if (text.size() >= PATH_MAX || absl::StrContains(text, '\0')) {
    return InputError("it is not a path, a data URI or an image in base64");
  }
  ImageSource source;
  source.path_ = folder / std::string(text);
  RETURN_IF_ERROR(BlameRow(policy.Check(source.path_)));
  ASSIGN_OR_RETURN(const File file, OpenImageFile(source.path_));
  ASSIGN_OR_RETURN(source.size_, file.Size());
  return source;
}

absl::StatusOr<ImageSource> ImageSource::Parse(const Json& value, const fs::path& folder,
                                               const PathPolicy& policy) {
  if (value.is_string()) return OfText(value.get_ref<const std::string&>(), folder, policy);
  if (value.is_binary()) {
    const std::vector<uint8_t>& bytes = value.get_binary();
    return OfBytes({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  // The datasets library keeps the original file's name in `path` beside the bytes.
  for (const char* field : {"bytes", "image", "image_url", "url", "path"}) {
    // NOLINTNEXTLINE(readability-container-size-empty): no JSON string is empty().
    if (value.contains(field) && !value[field].is_null() && value[field] != "") {
      return Parse(value[field], folder, policy);
    }
  }
  return InputError("it is of type ", value.type_name(),
                    ", not a path, a data URI, bytes, or an object with 'bytes' or 'path'");
}

uint64_t ImageSource::Key() const {
  return path_.empty() ? Checksum(bytes_)
                       : Checksum(fs::absolute(path_).lexically_normal().native());
}

absl::StatusOr<ImageSize> ImageSource::Measure() const {
  if (path_.empty() || size_ == 0) return MeasureImage(bytes_);
  ASSIGN_OR_RETURN(const File file, OpenImageFile(path_));
  void* const mapping = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.fd(), 0);
  if (mapping == MAP_FAILED) return FileError("map", path_, errno);
  const absl::Cleanup unmap = [&] { ::munmap(mapping, size_); };
  ::madvise(mapping, size_, MADV_RANDOM);
  return MeasureImage({static_cast<const char*>(mapping), static_cast<size_t>(size_)});
}

absl::StatusOr<std::string> ImageSource::TakeBytes() {
  if (path_.empty()) return std::move(bytes_);
  absl::StatusOr<std::string> bytes = ReadFile(path_, kMaxRowBytes);
  if (!bytes.ok()) return BlameRow(bytes.status());
  return bytes;
}

}  // namespace cohort
