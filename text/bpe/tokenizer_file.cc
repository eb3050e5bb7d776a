#include "text/bpe/tokenizer_file.h"

#include "runtime/base/status.h"

namespace cohort::bpe {
namespace {

// Takes the JSON parser's events. The tables hold up to a million entries, which a tree of JSON
// values would be slow to take and large to hold.
class Reader {
 public:
  bool null() { return Add(nullptr); }
  bool boolean(bool value) { return Add(value); }
  bool number_integer(int64_t value) { return Add(value); }
  bool number_float(double value, const std::string&) { return Add(value); }
  bool binary(Json::binary_t&) { return false; }

  bool number_unsigned(uint64_t value) {
    if (table_ != Table::kVocabulary) return Add(value);
    if (value > kMaxTokenId) return Fail("a token's id is too large");
    file_.vocabulary.emplace_back(std::move(key_), value);
    key_.clear();
    return true;
  }

  bool string(std::string& value) {
    if (table_ != Table::kMerges) return Add(value);
    if (table_depth_ > 1) {
      file_.merges.push_back(value);
      return true;
    }
    const size_t space = value.find(' ');
    if (space == std::string::npos) return Fail("a merge does not have two parts");
    file_.merges.push_back(value.substr(0, space));
    file_.merges.push_back(value.substr(space + 1));
    return true;
  }

  bool key(std::string& name) {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(size_t) { return Open(Json::value_t::object, "vocab", Table::kVocabulary); }
  bool start_array(size_t) { return Open(Json::value_t::array, "merges", Table::kMerges); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }

  bool parse_error(size_t position, const std::string&, const Json::exception&) {
    return Fail(absl::StrCat("invalid JSON at byte ", position));
  }

  TokenizerFile& file() { return file_; }
  const std::string& error() const { return error_; }

 private:
  enum class Table { kNone, kVocabulary, kMerges };

  bool Fail(std::string error) {
    error_ = std::move(error);
    return false;
  }

  Json& NextSlot() {
    if (open_.empty()) return file_.settings;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }

  bool Add(Json value) {
    if (table_ != Table::kNone) return Fail("the vocabulary or the merges hold a wrong value");
    NextSlot() = std::move(value);
    return true;
  }

  bool Open(Json::value_t type, const char* table_name, Table table) {
    if (in_model_ && open_.size() == 2 && table_ == Table::kNone && key_ == table_name)
      table_ = table;
    if (table_ != Table::kNone) {
      ++table_depth_;
      return true;
    }
    if (open_.size() >= kMaxJsonDepth) return Fail("the JSON nests too deeply");
    open_.push_back(&(NextSlot() = Json(type)));
    return true;
  }

  bool Close() {
    if (table_ == Table::kNone) {
      open_.pop_back();
      return true;
    }
    if (--table_depth_ == 0) table_ = Table::kNone;
    return file_.merges.size() % 2 == 0 || Fail("a merge does not have two parts");
  }

  TokenizerFile file_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::kNone;
  int64_t table_depth_ = 0;
  std::string error_;
};

}  // namespace

absl::StatusOr<TokenizerFile> ParseTokenizerFile(std::string_view text) {
  Reader reader;
  if (!Json::sax_parse(text.begin(), text.end(), &reader)) return InputError(reader.error());
  return std::move(reader.file());
}

}  // namespace cohort::bpe
