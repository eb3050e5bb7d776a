#include "data/readers/json_reader.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

bool IsSpace(char unit) { return unit == ' ' || unit == '\t' || IsLineEnd(unit); }

absl::StatusOr<std::vector<TextSpan>> IndexLines(TextFile& file) {
  std::vector<TextSpan> rows;
  int64_t begin = -1;
  int64_t first_line = 0;
  RETURN_IF_ERROR(file.Scan([&](char unit, int64_t offset, int64_t line) {
    if (begin < 0 && !IsSpace(unit)) {
      begin = offset;
      first_line = line;
    } else if (begin >= 0 && IsLineEnd(unit)) {
      rows.emplace_back(std::exchange(begin, -1), offset, first_line);
    }
  }));
  if (begin >= 0) rows.emplace_back(begin, file.size(), first_line);
  return rows;
}

// Finds the elements of an array, or a sequence of values, from brackets and quotes alone.
class ValueScanner {
 public:
  explicit ValueScanner(bool in_array) : row_depth_(in_array ? 1 : 0) {}

  void Feed(char unit, int64_t offset, int64_t line) {
    if (in_string_) {
      if (IsLineEnd(unit)) Fail(line, "a string is not closed");
      in_string_ = escaped_ || unit != '"';
      escaped_ = !escaped_ && unit == '\\';
      return;
    }
    if (IsSpace(unit)) return;
    const bool opens = unit == '{' || unit == '[';
    const bool closes = unit == '}' || unit == ']';
    if (depth_ < row_depth_) {
      if (std::exchange(opened_, true)) Fail(line, "there is more after the array of rows");
    } else if (depth_ == row_depth_ && (unit == ',' || closes)) {
      EndRow(offset);
    } else if (begin_ < 0) {
      begin_ = offset;
      first_line_ = line;
    }
    in_string_ = unit == '"';
    depth_ += opens - closes;
    if (depth_ < 0) Fail(line, "a bracket closes nothing");
    if (closes && depth_ == row_depth_) EndRow(offset + 1);
  }

  absl::StatusOr<std::vector<TextSpan>> Finish(int64_t size) {
    if (depth_ > 0) Fail(first_line_, "a bracket is not closed, so the file may be cut short");
    RETURN_IF_ERROR(status_);
    EndRow(size);
    return std::move(rows_);
  }

 private:
  void EndRow(int64_t end) {
    if (begin_ >= 0 && status_.ok())
      rows_.emplace_back(std::exchange(begin_, -1), end, first_line_);
  }

  void Fail(int64_t line, absl::string_view reason) {
    if (status_.ok()) status_ = InputError("invalid JSON at line ", line, ": ", reason);
  }

  const int64_t row_depth_;
  int64_t depth_ = 0;
  bool opened_ = false;
  bool in_string_ = false;
  bool escaped_ = false;
  int64_t begin_ = -1;
  int64_t first_line_ = 1;
  std::vector<TextSpan> rows_;
  absl::Status status_;
};

absl::StatusOr<std::vector<TextSpan>> Index(TextFile& file) {
  ASSIGN_OR_RETURN(const std::string units, file.ReadUnits(0, 1 << 16));
  const absl::string_view head = absl::StripLeadingAsciiWhitespace(units);
  const absl::string_view first_line = head.substr(0, head.find_first_of("\r\n"));
  const bool in_array = !head.empty() && head[0] == '[';
  // Lines are the safer unit: one broken row cannot swallow the next.
  if (!in_array && absl::StripAsciiWhitespace(first_line) != "{") return IndexLines(file);
  ValueScanner scanner(in_array);
  RETURN_IF_ERROR(file.Scan(
      [&](char unit, int64_t offset, int64_t line) { scanner.Feed(unit, offset, line); }));
  return scanner.Finish(file.size());
}

class JsonReader : public RowReader {
 public:
  JsonReader(TextFile file, std::vector<TextSpan> rows)
      : file_(std::move(file)), rows_(std::move(rows)) {}

  std::optional<uint64_t> checksum() const override { return file_.checksum(); }
  int64_t size() const override { return std::ssize(rows_); }
  std::optional<int64_t> Line(int64_t row) const override { return rows_[row].line; }

  absl::StatusOr<Json> Read(int64_t row) const override {
    ASSIGN_OR_RETURN(const std::string text, file_.ReadText(rows_[row]));
    absl::StatusOr<Json> value =
        ParsePythonJson(absl::StripSuffix(absl::StripTrailingAsciiWhitespace(text), ","));
    if (!value.ok()) {
      RETURN_IF_ERROR(CheckUtf8(text));
      if (!text.starts_with('{') && !text.starts_with('[')) {
        return InputError(
            "the line is not a JSON object. If it is a title, a comment or a Markdown fence, "
            "remove it.");
      }
    } else if (!value->is_object()) {
      return InputError("the row is a JSON ", value->type_name(), ", not an object with columns");
    }
    return value;
  }

 private:
  const TextFile file_;
  const std::vector<TextSpan> rows_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowReader>> OpenJson(TextFile file) {
  ASSIGN_OR_RETURN(std::vector<TextSpan> rows, Index(file));
  return std::make_unique<JsonReader>(std::move(file), std::move(rows));
}

}  // namespace cohort
