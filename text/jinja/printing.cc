#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "absl/strings/str_format.h"
#include "text/jinja/builtins.h"
#include "text/unicode/unicode.h"

namespace cohort::jinja {
namespace {

// The shortest digits that read back the same, with an exponent where Python writes one.
std::string FloatText(double number) {
  const double size = std::abs(number);
  const bool plain = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 40> digits;
  std::string text(digits.data(),
                   std::to_chars(digits.begin(), digits.end(), std::isnan(number) ? size : number,
                                 plain ? std::chars_format::fixed : std::chars_format::scientific)
                       .ptr);
  if (plain && text.find('.') == std::string::npos) text += ".0";
  return text;
}

struct Style {
  bool json = false;  // Otherwise Python's repr.
  bool ascii = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
};

class Printer {
 public:
  Printer(Heap& heap, const Style& style) : heap_(heap), style_(style) {}

  Value Run(Value value) && {
    Print(value);
    return heap_.NewString(std::move(text_));
  }

 private:
  void Write(std::string_view text) { heap_.Append(text_, text); }

  void Print(Value value) {
    const Heap::Level level(heap_);
    if (value.IsString()) return PrintString(value.String());
    if (const auto* integer = value.As<int64_t>()) return Write(std::to_string(*integer));
    if (const auto* number = value.As<double>()) return PrintFloat(*number);
    if (const auto* dict = value.As<Dict>()) return PrintDict(*dict->entries);
    if (const auto* sequence = value.As<Sequence>()) return PrintSequence(*sequence);
    if (value.Is<None>()) return Write(style_.json ? "null" : "None");
    if (value.Is<bool>() && style_.json) return Write(value.Truthy() ? "true" : "false");
    if (value.Is<bool>()) return Write(value.Truthy() ? "True" : "False");
    if (value.Is<Undefined>() && !style_.json) return Write("Undefined");
    throw Error("cannot print ", value.Describe());
  }

  void PrintFloat(double number) {
    if (!style_.json || std::isfinite(number)) return Write(FloatText(number));
    Write(std::isnan(number) ? "NaN" : number > 0 ? "Infinity" : "-Infinity");
  }

  // Empty for a character that stands for itself.
  std::string Escape(uint32_t character, char quote) const {
    if (character == quote || character == '\\') return {'\\', static_cast<char>(character)};
    if (character >= ' ' && character <= '~') return "";
    const std::string_view named = style_.json ? "\n\r\t\b\f" : "\n\r\t";
    if (const size_t at = named.find(static_cast<char>(character));
        character < ' ' && at < named.size()) {
      return {'\\', "nrtbf"[at]};
    }
    if (style_.json) {
      if (character >= ' ' && !style_.ascii) return "";
      if (character <= 0xFFFF) return absl::StrFormat("\\u%04x", character);
      return absl::StrFormat("\\u%04x\\u%04x", 0xD7C0 + (character >> 10),
                             0xDC00 + (character & 0x3FF));
    }
    if (unicode::IsPrintable(character)) return "";
    if (character <= 0xFF) return absl::StrFormat("\\x%02x", character);
    if (character <= 0xFFFF) return absl::StrFormat("\\u%04x", character);
    return absl::StrFormat("\\U%08x", character);
  }

  void PrintString(std::string_view text) {
    heap_.Scan(text);
    const auto has = [&](char c) { return text.find(c) != std::string_view::npos; };
    const char quote = style_.json || (has('\'') && !has('"')) ? '"' : '\'';
    Write({&quote, 1});
    size_t written = 0;
    for (size_t start = 0, end = 0; start < text.size(); start = end) {
      const std::string escape = Escape(unicode::Next(text, end), quote);
      if (escape.empty()) continue;
      Write(text.substr(written, start - written));
      Write(escape);
      written = end;
    }
    Write(text.substr(written));
    Write({&quote, 1});
  }

  void NewLine() {
    if (!style_.indent) return;
    Write("\n");
    for (int i = 0; i < depth_; ++i) Write(*style_.indent);
  }

  template <typename Items, typename PrintItem>
  void PrintItems(std::string_view open, const Items& items, PrintItem print,
                  std::string_view close) {
    Write(open);
    ++depth_;
    for (const auto& item : items) {
      if (&item != items.data()) Write(style_.item_separator);
      NewLine();
      print(item);
    }
    --depth_;
    if (!items.empty()) NewLine();
    Write(close);
  }

  void PrintSequence(const Sequence& sequence) {
    if (sequence.kind == Sequence::kGenerator)
      throw Error("cannot print a generator: add '| list'");
    const auto print = [&](Value item) { Print(item); };
    if (style_.json || sequence.kind == Sequence::kList) {
      PrintItems("[", *sequence.items, print, "]");
    } else {
      PrintItems("(", *sequence.items, print, sequence.items->size() == 1 ? ",)" : ")");
    }
  }

  void PrintDict(Entries entries) {
    if (style_.sort_keys) {
      std::ranges::stable_sort(
          entries, [&](const auto& a, const auto& b) { return Less(heap_, a.first, b.first); });
    }
    const auto print = [&](const auto& entry) {
      const bool needs_quotes = style_.json && !entry.first.IsString();
      if (needs_quotes) Write("\"");
      Print(entry.first);
      if (needs_quotes) Write("\"");
      Write(style_.key_separator);
      Print(entry.second);
    };
    PrintItems("{", entries, print, "}");
  }

  Heap& heap_;
  const Style style_;
  std::string text_;
  int depth_ = 0;
};

}  // namespace

std::string_view ToText(Heap& heap, Value value) {
  if (value.Is<Undefined>()) return "";
  return (value.IsString() ? value : Printer(heap, Style()).Run(value)).String();
}

Value ToJson(Heap& heap, Value value, const Arguments& arguments) {
  Style style = {.json = true,
                 .ascii = arguments.Get(0, "ensure_ascii").Truthy(),
                 .sort_keys = arguments.Get(3, "sort_keys").Truthy()};
  if (const Value indent = arguments.Get(1, "indent"); !indent.IsMissing()) {
    style.indent =
        (indent.IsString() ? indent : ApplyOperator(heap, "*", std::string_view(" "), indent))
            .String();
    style.item_separator = ",";
  }
  if (const Value separators = arguments.Get(2, "separators"); !separators.IsMissing()) {
    style.item_separator = GetItem(heap, separators, int64_t{0}).String();
    style.key_separator = GetItem(heap, separators, int64_t{1}).String();
  }
  return Printer(heap, style).Run(value);
}

}  // namespace cohort::jinja
