#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "data/readers/source_file.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/text_encoding.h"

namespace cohort {

// Where a row lies in a TextFile. This is all that is kept in memory for a row.
struct TextSpan {
  TextSpan(int64_t begin, int64_t end, int64_t first_line);

  int64_t offset;
  uint32_t length;  // Saturates, far above the limit on a row.
  uint32_t line;
};

// A file in UTF-8 or UTF-16. Offsets count code units from after any byte-order mark.
class TextFile {
 public:
  // Refuses, by name, the binary formats that are mistaken for datasets.
  static absl::StatusOr<TextFile> Open(SourceFile source);

  // Up to `length` units as one byte each: ASCII as it is, and any other unit as some byte above
  // 127. All the structure of JSON and CSV is ASCII, so one scanner serves both encodings.
  absl::StatusOr<std::string> ReadUnits(int64_t offset, int64_t length) const;

  // UTF-8, which is invalid where the file is. Refuses a span over the limit on a row.
  absl::StatusOr<std::string> ReadText(const TextSpan& span) const;

  // Calls `visit(unit, offset, line)` for each unit, in constant memory. A line ends with LF, CRLF
  // or CR.
  template <typename Visit>
  absl::Status Scan(Visit visit) {
    constexpr int64_t kChunk = 1 << 20;
    int64_t line = 1;
    char previous = 0;
    for (int64_t offset = 0; offset < size();) {
      ASSIGN_OR_RETURN(std::string bytes, ReadBytes(offset, kChunk));
      checksum_ = Checksum(bytes.data(), bytes.size(), checksum_);
      for (const char unit : ToUnits(std::move(bytes))) {
        visit(unit, offset++, line);
        if (unit == '\r' || (unit == '\n' && previous != '\r')) ++line;
        previous = unit;
      }
    }
    return absl::OkStatus();
  }

  int64_t size() const { return (source_.size() - encoding_.mark_bytes) / encoding_.unit_bytes; }
  const fs::path& path() const { return source_.path(); }
  // Of what Scan has read.
  uint64_t checksum() const { return checksum_; }

 private:
  TextFile(SourceFile source, TextEncoding encoding)
      : source_(std::move(source)), encoding_(encoding) {}

  absl::StatusOr<std::string> ReadBytes(int64_t offset, int64_t length) const;
  std::string ToUnits(std::string bytes) const;

  SourceFile source_;
  TextEncoding encoding_;
  uint64_t checksum_ = 0;
};

// The error for a row that is in some other encoding, or OK.
absl::Status CheckUtf8(absl::string_view text);

inline bool IsLineEnd(char unit) { return unit == '\n' || unit == '\r'; }

}  // namespace cohort
