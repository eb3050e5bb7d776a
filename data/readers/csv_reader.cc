#include "data/readers/csv_reader.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int64_t kSampleUnits = 1 << 20;
constexpr size_t kMaxTitleRecords = 50;

struct Dialect {
  char separator = ',';
  bool skip_spaces = false;  // Cells are written as in "a, b, c".
};

// RFC 4180's grammar, one unit at a time. A quote inside a bare cell is text. arrow::csv
// gives no offsets to read a row by, and fails a whole file for one row's fault.
class Lexer {
 public:
  enum Token { kText, kMarkup, kCellEnd, kRecordEnd, kTextAfterQuote };

  explicit Lexer(Dialect dialect) : dialect_(dialect) {}

  Token Feed(char unit) {
    if (state_ == kQuoted) return unit == '"' ? Enter(kAfterQuote, kMarkup) : kText;
    if (unit == dialect_.separator) return Enter(kCellStart, kCellEnd);
    if (IsLineEnd(unit)) return Enter(kCellStart, kRecordEnd);
    if (state_ == kBare) return kText;
    if (state_ == kCellStart) {
      if (unit == ' ' && dialect_.skip_spaces) return kMarkup;
      return unit == '"' ? Enter(kQuoted, kMarkup) : Enter(kBare, kText);
    }
    if (unit == '"' && state_ == kAfterQuote) return Enter(kQuoted, kText);
    return unit == ' ' ? Enter(kClosed, kMarkup) : Enter(kBare, kTextAfterQuote);
  }

  bool in_quotes() const { return state_ == kQuoted; }

 private:
  enum State { kCellStart, kBare, kQuoted, kAfterQuote, kClosed };

  Token Enter(State state, Token token) {
    state_ = state;
    return token;
  }

  Dialect dialect_;
  State state_ = kCellStart;
};

// Collects the records that are not blank.
class RecordScanner {
 public:
  explicit RecordScanner(Dialect dialect) : lexer_(dialect) {}

  void Feed(char unit, int64_t offset, int64_t line) {
    if (begin_ < 0) {
      begin_ = offset;
      first_line_ = line;
    }
    const Lexer::Token token = lexer_.Feed(unit);
    if (token == Lexer::kRecordEnd) EndRecord(offset);
    if (token == Lexer::kText || token == Lexer::kTextAfterQuote) {
      blank_ = blank_ && absl::ascii_isspace(unit);
    }
  }

  std::vector<TextSpan> Finish(int64_t end) {
    EndRecord(end);
    return std::move(records_);
  }

 private:
  void EndRecord(int64_t end) {
    if (!blank_) records_.emplace_back(begin_, end, first_line_);
    begin_ = -1;
    blank_ = true;
  }

  Lexer lexer_;
  int64_t begin_ = -1;
  int64_t first_line_ = 0;
  bool blank_ = true;
  std::vector<TextSpan> records_;
};

absl::StatusOr<std::vector<std::string>> SplitRecord(absl::string_view record, Dialect dialect) {
  Lexer lexer(dialect);
  std::vector<std::string> cells(1);
  char previous = 0;
  for (const char unit : record) {
    const Lexer::Token token = lexer.Feed(unit);
    if (token == Lexer::kTextAfterQuote) {
      return InputError("cell ", cells.size(),
                        " goes on after its closing quote. Put the whole "
                        "cell in quotes, and write each quote inside it twice.");
    }
    if (token == Lexer::kCellEnd) cells.emplace_back();
    if (cells.size() > kMaxObjectKeys) {
      return InputError("the row has over ", WithCommas(kMaxObjectKeys), " cells");
    }
    // A line break inside a cell is LF, however the file was saved.
    if (token == Lexer::kText && !(unit == '\n' && previous == '\r')) {
      cells.back() += unit == '\r' ? '\n' : unit;
    }
    previous = unit;
  }
  if (lexer.in_quotes()) {
    return InputError("cell ", cells.size(),
                      " opens a quote that the rest of the file never closes");
  }
  return cells;
}

bool IsBlank(absl::string_view cell) { return absl::StripAsciiWhitespace(cell).empty(); }

bool IsAmong(absl::string_view cell, std::span<const std::string> names) {
  return std::ranges::any_of(names, [&](const std::string& name) {
    return absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(cell), name);
  });
}

bool IsTotal(absl::string_view cell) {
  const std::string words[] = {"total", "totals", "grand total", "sum"};
  return IsAmong(cell, words);
}

// A record that could be the header, since one of its cells names a key column. So may a title's.
struct Header {
  Dialect dialect;
  TextSpan span;
  size_t index;  // Among the records that are not blank.
  int names;
  bool heads_table;  // It has several names, and the next record is as wide.
};

void FindHeaders(const TextFile& file, absl::string_view sample, char separator,
                 std::span<const std::string> key_columns, std::vector<Header>& headers) {
  const Dialect spaced = {separator, /*skip_spaces=*/true};
  RecordScanner scanner(spaced);
  for (size_t at = 0; at < sample.size(); ++at) scanner.Feed(sample[at], at, 0);
  const std::vector<TextSpan> records = scanner.Finish(sample.size());
  const auto text = [&](size_t i) { return file.ReadText(records[i]).value_or(""); };
  const auto cells = [&](size_t i) {
    return SplitRecord(text(i), spaced).value_or(std::vector<std::string>());
  };
  for (size_t i = 0; i < std::min(records.size(), kMaxTitleRecords); ++i) {
    const std::vector<std::string> names = cells(i);
    const auto is_key = [&](const std::string& name) { return IsAmong(name, key_columns); };
    if (std::ranges::none_of(names, is_key)) continue;
    const int named = names.size() - std::ranges::count_if(names, IsBlank);
    const bool as_wide = i + 1 == records.size() || cells(i + 1).size() == names.size();
    const bool skip_spaces = absl::StrContains(text(i), std::string{separator, ' '});
    // A table of one column has no separator, so its cells need no quotes for one.
    const Dialect dialect = {names.size() > 1 ? separator : '\0', skip_spaces};
    headers.push_back({dialect, records[i], i, named, as_wide && named > 1});
  }
}

absl::StatusOr<Header> FindHeader(const TextFile& file, std::span<const std::string> key_columns) {
  ASSIGN_OR_RETURN(const std::string sample, file.ReadUnits(0, kSampleUnits));
  const bool tabs = absl::EndsWithIgnoreCase(file.path().native(), ".tsv");
  std::vector<Header> headers;
  for (const char separator : absl::string_view(tabs ? "\t,;|" : ",;\t|")) {
    FindHeaders(file, sample, separator, key_columns, headers);
  }
  if (headers.empty()) {
    return InputError("none of its first ", kMaxTitleRecords,
                      " lines is a header with the column '", key_columns.front(),
                      "'. Set dataset.prompt_column to the column that holds the prompts.");
  }
  const Header& first = *std::ranges::min_element(headers, {}, &Header::index);
  const Header& best = *std::ranges::min_element(headers, {}, [](const Header& header) {
    return std::tuple(!header.heads_table, header.span.offset, -header.names);
  });
  const auto line_of = [&](const Header& header) {
    const std::string above =
        absl::StrReplaceAll(sample.substr(0, header.span.offset), {{"\r\n", "\n"}});
    return 1 + std::ranges::count_if(above, IsLineEnd);
  };
  if (best.index > first.index + 1) {
    return InputError(
        "line ", line_of(first), " and line ", line_of(best),
        " could each be the header, and with the second the lines between would be lost. ",
        "Remove any title, and put quotes around each cell that holds a separator.");
  }
  if (best.index > 0) {
    LogInfo(file.path().string(), ": the header is on line ", line_of(best),
            ", and what stands above it is taken for a title");
  }
  return best;
}

// A spreadsheet writes what it shows, which need not be the value that was meant.
absl::Status CheckCell(const std::string& column, absl::string_view cell, char separator,
                       bool is_answer) {
  constexpr absl::string_view kErrors[] = {"#DIV/0!", "#N/A",   "#NAME?",  "#NULL!",  "#NUM!",
                                           "#REF!",   "#CALC!", "#SPILL!", "#VALUE!", "#ERROR!"};
  cell = absl::StripAsciiWhitespace(cell);
  if (absl::c_linear_search(kErrors, cell)) {
    return InputError("the column '", column, "' holds the spreadsheet's error ", cell);
  }
  const std::vector<absl::string_view> parts = absl::StrSplit(absl::StripPrefix(cell, "-"), ',');
  const auto is_digits = [](absl::string_view part) {
    return !part.empty() && part.find_first_not_of("0123456789.") == absl::string_view::npos;
  };
  // Where the comma is the decimal mark, spreadsheets separate cells with semicolons.
  if (is_answer && separator != ',' && parts.size() == 2 && std::ranges::all_of(parts, is_digits) &&
      !absl::StrContains(parts[1], '.') && (separator == ';' || parts[1].size() != 3)) {
    return InputError(
        "the column '", column, "' seems to hold a number with a decimal comma. ",
        "Write a number with a point and no comma, or a list with a space after the comma.");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ReadCells(const TextFile& file, const TextSpan& span,
                                                   Dialect dialect) {
  ASSIGN_OR_RETURN(const std::string text, file.ReadText(span));
  RETURN_IF_ERROR(CheckUtf8(text));
  return SplitRecord(text, dialect);
}

absl::StatusOr<std::vector<std::string>> ReadNames(const TextFile& file, const Header& header) {
  ASSIGN_OR_RETURN(std::vector<std::string> names, ReadCells(file, header.span, header.dialect));
  absl::flat_hash_set<std::string> seen;
  for (std::string& name : names) {
    absl::StripAsciiWhitespace(&name);
    if (!name.empty() && !seen.insert(name).second) {
      return InputError("its header has the column '", name, "' twice. Rename one.");
    }
  }
  while (names.back().empty()) names.pop_back();
  return names;
}

class CsvReader : public RowReader {
 public:
  CsvReader(TextFile file, Dialect dialect, std::vector<std::string> names,
            std::vector<TextSpan> rows, std::span<const std::string> key_columns,
            std::span<const std::string> answer_columns)
      : file_(std::move(file)),
        dialect_(dialect),
        names_(std::move(names)),
        rows_(std::move(rows)),
        key_columns_(key_columns.begin(), key_columns.end()),
        answer_columns_(answer_columns.begin(), answer_columns.end()) {}

  std::optional<uint64_t> checksum() const override { return file_.checksum(); }
  int64_t size() const override { return std::ssize(rows_); }
  std::optional<int64_t> Line(int64_t row) const override { return rows_[row].line; }

  absl::StatusOr<Json> Read(int64_t row) const override {
    ASSIGN_OR_RETURN(std::vector<std::string> cells, ReadCells(file_, rows_[row], dialect_));
    while (cells.size() > names_.size() && IsBlank(cells.back())) cells.pop_back();
    if (cells.size() != names_.size()) {
      return InputError("the header has ", names_.size(), " columns but the row has ", cells.size(),
                        ". A cell that holds the separator or a line break needs quotes.");
    }
    if (cells == names_) return InputError("the row repeats the header. Remove it.");
    if (row + 1 == size() && IsTotal(FirstKeyCell(cells)))
      return InputError("the last row looks like a line of totals. Remove it.");
    Json columns = Json::object();
    for (size_t i = 0; i < cells.size(); ++i) {
      const bool is_answer = IsAmong(names_[i], answer_columns_);
      if (is_answer || IsAmong(names_[i], key_columns_))
        RETURN_IF_ERROR(CheckCell(names_[i], cells[i], dialect_.separator, is_answer));
      if (!names_[i].empty()) {
        columns[names_[i]] = cells[i].empty() ? Json() : Json(std::move(cells[i]));
      } else if (!IsBlank(cells[i])) {
        columns[absl::StrCat("Unnamed: ", i)] = std::move(cells[i]);  // As pandas names it.
      }
    }
    return columns;
  }

 private:
  absl::string_view FirstKeyCell(const std::vector<std::string>& cells) const {
    for (const std::string& key : key_columns_) {
      for (size_t i = 0; i < cells.size(); ++i) {
        if (absl::EqualsIgnoreCase(names_[i], key) && !IsBlank(cells[i])) return cells[i];
      }
    }
    return "";
  }

  const TextFile file_;
  const Dialect dialect_;
  const std::vector<std::string> names_;
  const std::vector<TextSpan> rows_;
  const std::vector<std::string> key_columns_;
  const std::vector<std::string> answer_columns_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowReader>> OpenCsv(TextFile file,
                                                   std::span<const std::string> key_columns,
                                                   std::span<const std::string> answer_columns) {
  ASSIGN_OR_RETURN(const Header header, FindHeader(file, key_columns));
  ASSIGN_OR_RETURN(std::vector<std::string> names, ReadNames(file, header));
  const int64_t body = header.span.offset + header.span.length;
  RecordScanner scanner(header.dialect);
  RETURN_IF_ERROR(file.Scan([&](char unit, int64_t offset, int64_t line) {
    if (offset >= body) scanner.Feed(unit, offset, line);
  }));
  std::vector<TextSpan> rows = scanner.Finish(file.size());
  return std::make_unique<CsvReader>(std::move(file), header.dialect, std::move(names),
                                     std::move(rows), key_columns, answer_columns);
}

}  // namespace cohort
