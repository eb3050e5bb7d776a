#include "text/literals.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"

namespace cohort {
namespace {

// The message and the request that hold a value nest deeper.
constexpr int kMaxLiteralDepth = kMaxJsonDepth / 2;

struct LiteralReader {
  std::optional<Json> Value(int depth) {
    if (depth > kMaxLiteralDepth) return std::nullopt;
    if (Take("{")) return Items("}", Json::object(), depth);
    if (Take("[")) return Items("]", Json::array(), depth);
    if (Take("(")) return Items(")", Json::array(), depth);
    return AtQuote() ? Quoted() : Word();
  }

  bool Take(absl::string_view mark) {
    rest = absl::StripLeadingAsciiWhitespace(rest);
    return absl::ConsumePrefix(&rest, mark);
  }

  absl::string_view TakeBytes(size_t count) {
    return std::exchange(rest, absl::ClippedSubstr(rest, count)).substr(0, count);
  }

  bool AtQuote() const {
    return absl::StartsWith(rest, "\"") || absl::StartsWith(rest, "'") ||
           absl::StartsWith(rest, kGemmaQuote);
  }

  std::optional<Json> Items(absl::string_view close, Json items, int depth) {
    while (!Take(close)) {
      std::optional<Json> key;
      if (items.is_object()) {
        key = AtQuote() ? Quoted() : BareKey();
        if (!key || !Take(":")) return std::nullopt;
      }
      std::optional<Json> value = Value(depth + 1);
      if (!value) return std::nullopt;
      (key ? items[key->get<std::string>()] : items.emplace_back()) = *std::move(value);
      if (!Take(",") && !absl::StartsWith(rest, close)) return std::nullopt;
    }
    return items;
  }

  std::optional<Json> BareKey() {
    const absl::string_view key =
        absl::StripAsciiWhitespace(TakeBytes(rest.find_first_of(":,{}[]<\"")));
    if (key.empty()) return std::nullopt;
    return Json(std::string(key));
  }

  std::optional<Json> Quoted() {
    if (Take(kGemmaQuote)) {
      Json text = std::string(TakeBytes(rest.find(kGemmaQuote)));
      if (!Take(kGemmaQuote)) return std::nullopt;
      return text;
    }
    const absl::string_view quote = TakeBytes(1);
    std::string json = "\"";
    while (!absl::ConsumePrefix(&rest, quote)) {
      if (rest.empty()) return std::nullopt;
      const absl::string_view piece = TakeBytes(rest[0] == '\\' ? 2 : 1);
      absl::StrAppend(&json, piece == "\\'"   ? "'"
                             : piece == "\""  ? "\\\""
                             : piece == "\\x" ? "\\u00"
                                              : piece);
    }
    return Parsed(json + "\"");
  }

  std::optional<Json> Word() {
    const auto is_of_word = [](char c) {
      return absl::ascii_isalnum(c) || c == '-' || c == '+' || c == '.';
    };
    const absl::string_view word =
        TakeBytes(std::ranges::find_if_not(rest, is_of_word) - rest.begin());
    if (word == "True" || word == "False") return Json(word == "True");
    if (word == "None") return Json();
    std::optional<Json> value = Parsed(word);
    if (value && value->is_number_float() && word.find_first_of(".eE") == word.npos)
      return Json::binary({word.begin(), word.end()});
    return value;
  }

  static std::optional<Json> Parsed(absl::string_view json) {
    Json value = Json::parse(json.begin(), json.end(), nullptr, /*allow_exceptions=*/false);
    if (value.is_discarded()) return std::nullopt;
    return value;
  }

  absl::string_view rest;
};

}  // namespace

std::optional<Json> TakeLiteral(absl::string_view& text) {
  LiteralReader reader = {text};
  std::optional<Json> value = reader.Value(/*depth=*/0);
  if (value) text = reader.rest;
  return value;
}

std::optional<Json> TakeJsonLiteral(absl::string_view& text) {
  absl::string_view rest = text;
  std::optional<Json> value = TakeLiteral(rest);
  if (!value || !Json::accept(text.begin(), text.end() - rest.size())) return std::nullopt;
  text = rest;
  return value;
}

std::string ExactJson(const Json& value) {
  if (value.is_binary()) return {value.get_binary().begin(), value.get_binary().end()};
  if (!value.is_structured()) return DumpJson(value);
  std::string items;
  for (const auto& [key, item] : value.items()) {
    absl::StrAppend(&items, items.empty() ? "" : ", ",
                    value.is_object() ? DumpJson(key) + ": " : "", ExactJson(item));
  }
  return value.is_object() ? "{" + items + "}" : "[" + items + "]";
}

}  // namespace cohort
