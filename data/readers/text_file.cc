#include "data/readers/text_file.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "data/readers/row_reader.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::pair<std::string_view, const char*> kOtherFiles[] = {
    {"\x1F\x8B", "it is compressed twice. Decompress it."},
    {"PAR1", "it is a compressed Parquet file. Decompress it."},
    {"\xFD\x37zXZ", "it is compressed with xz. Decompress it."},
    {"BZh91AY", "it is compressed with bzip2. Decompress it."},
    {"PK\x03\x04", "it is a zip archive or an Excel workbook. Unpack it, or save it as CSV UTF-8."},
    {"\xD0\xCF\x11\xE0", "it is an Excel workbook. Save it as CSV UTF-8."},
    {"version https://git-lfs", "it is a Git LFS pointer, not the data. Run git lfs pull."},
    {"\xFF\xFE\0\0"sv, "it is in UTF-32. Save it as UTF-8."},
    {"\0\0\xFE\xFF"sv, "it is in UTF-32. Save it as UTF-8."},
};

uint32_t Saturate(int64_t value) {
  return std::min<int64_t>(value, std::numeric_limits<uint32_t>::max());
}

}  // namespace

TextSpan::TextSpan(int64_t begin, int64_t end, int64_t first_line)
    : offset(begin), length(Saturate(end - begin)), line(Saturate(first_line)) {}

absl::StatusOr<TextFile> TextFile::Open(SourceFile source) {
  ASSIGN_OR_RETURN(const std::string head, source.Read(0, 32));
  for (const auto& [signature, reason] : kOtherFiles) {
    if (head.starts_with(signature)) return InputError(reason);
  }
  return TextFile(std::move(source), TextEncoding::Of(head));
}

absl::StatusOr<std::string> TextFile::ReadBytes(int64_t offset, int64_t length) const {
  return source_.Read(encoding_.mark_bytes + offset * encoding_.unit_bytes,
                      length * encoding_.unit_bytes);
}

absl::StatusOr<std::string> TextFile::ReadUnits(int64_t offset, int64_t length) const {
  ASSIGN_OR_RETURN(std::string bytes, ReadBytes(offset, length));
  return ToUnits(std::move(bytes));
}

std::string TextFile::ToUnits(std::string bytes) const {
  if (encoding_.unit_bytes == 1) return bytes;
  std::string units(bytes.size() / 2, '\0');
  for (size_t i = 0; i < units.size(); ++i) {
    units[i] =
        bytes[2 * i + !encoding_.big_endian] == 0 ? bytes[2 * i + encoding_.big_endian] : '\x80';
  }
  return units;
}

absl::StatusOr<std::string> TextFile::ReadText(const TextSpan& span) const {
  RETURN_IF_ERROR(CheckRowSize(int64_t{span.length} * encoding_.unit_bytes));
  ASSIGN_OR_RETURN(std::string bytes, ReadBytes(span.offset, span.length));
  return encoding_.ToUtf8(std::move(bytes));
}

absl::Status CheckUtf8(absl::string_view text) {
  if (ToValidUtf8(text) == text) return absl::OkStatus();
  return InputError("the text is not valid UTF-8 or UTF-16. Save the file as UTF-8.");
}

}  // namespace cohort
