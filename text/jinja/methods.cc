#include <algorithm>
#include <array>
#include <ctime>

#include "runtime/base/strings.h"
#include "text/jinja/builtins.h"
#include "text/unicode/unicode.h"

namespace cohort::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool IsOneOf(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// A negative or missing count sets no limit.
int64_t Limit(Value count) {
  return count.IsMissing() || count.Integer() < 0 ? INT64_MAX : count.Integer();
}

std::string_view Strip(Heap& heap, std::string_view text, std::string_view side, Value characters) {
  const auto strips = [&](char32_t character) {
    if (characters.IsMissing()) return IsPythonSpace(character);
    heap.Scan(characters.String());
    std::string bytes;
    unicode::Append(character, bytes);
    return characters.String().find(bytes) != kNowhere;
  };
  if (side != "rstrip") text = unicode::StripStart(text, strips);
  return side == "lstrip" ? text : unicode::StripEnd(text, strips);
}

Value Split(Heap& heap, std::string_view text, Value separator, int64_t cuts) {
  std::vector<Value> parts;
  if (separator.IsMissing()) {
    const auto in_word = [](char32_t character) { return !IsPythonSpace(character); };
    while (!(text = unicode::StripStart(text, IsPythonSpace)).empty()) {
      const std::string_view rest = cuts-- > 0 ? unicode::StripStart(text, in_word) : "";
      heap.Append(parts, text.substr(0, text.size() - rest.size()));
      text = rest;
    }
    return heap.NewSequence(std::move(parts));
  }
  if (separator.String().empty()) throw Error("cannot split by an empty separator");
  for (size_t at = 0; cuts-- > 0 && (at = unicode::Find(text, separator.String())) != kNowhere;) {
    heap.Append(parts, text.substr(0, at));
    text.remove_prefix(at + separator.String().size());
  }
  heap.Append(parts, text);
  return heap.NewSequence(std::move(parts));
}

Value Join(Heap& heap, std::string_view separator, Value items) {
  const std::vector<Value>& parts = Iterate(heap, items);
  std::string text;
  for (const Value& part : parts) {
    if (&part != parts.data()) heap.Append(text, separator);
    heap.Append(text, part.String());
  }
  return heap.NewString(std::move(text));
}

Value ChangeCase(Heap& heap, std::string_view text, std::string_view how) {
  heap.Step(std::ssize(text) / 4);
  heap.Reserve(text.size(), 2);
  std::string changed;
  bool after_letter = false;
  for (size_t at = 0; at < text.size();) {
    const bool upper =
        how == "upper" || (how == "capitalize" && at == 0) || (how == "title" && !after_letter);
    const char32_t character = unicode::Next(text, at);
    unicode::Append(upper ? unicode::ToUpper(character) : unicode::ToLower(character), changed);
    after_letter = unicode::ToUpper(character) != unicode::ToLower(character);
  }
  return heap.NewString(std::move(changed));
}

Value CallStringMethod(Heap& heap, std::string_view text, std::string_view name,
                       const Arguments& arguments) {
  const Value first = arguments.Get(0, "sep");
  if (name == "startswith" || name == "endswith") {
    if (arguments.positional.size() != 1) throw Error(AbslView(name), " takes one argument");
    const auto matches = [&](Value part) {
      heap.Scan(part.String());
      return name == "endswith" ? text.ends_with(part.String()) : text.starts_with(part.String());
    };
    return first.Is<Sequence>() ? std::ranges::any_of(Iterate(heap, first), matches)
                                : matches(first);
  }
  heap.Scan(text);
  if (name.ends_with("strip")) return Strip(heap, text, name, first);
  if (name == "split") return Split(heap, text, first, Limit(arguments.Get(1, "maxsplit")));
  if (name == "join") return Join(heap, text, first);
  if (name == "replace") {
    const Value parts = Split(heap, text, first.String(), Limit(arguments.Get(2, "count")));
    return Join(heap, arguments.Get(1).String(), parts);
  }
  return ChangeCase(heap, text, name);
}

Value CallDictMethod(Heap& heap, const Entries& entries, std::string_view name,
                     const Arguments& arguments) {
  if (name == "get") {
    const Value* const found = FindEntry(heap, entries, arguments.Get(0));
    return found != nullptr ? *found : arguments.positional.size() > 1 ? arguments.Get(1) : None();
  }
  std::vector<Value> items;
  for (const auto& [key, value] : entries) {
    heap.Append(items, name == "keys"     ? key
                       : name == "values" ? value
                                          : heap.NewSequence({key, value}, Sequence::kTuple));
  }
  return heap.NewSequence(std::move(items));
}

Value Range(Heap& heap, const Arguments& arguments) {
  constexpr int64_t kMaxLength = 100'000;  // That of Jinja's sandbox.
  const size_t count = arguments.positional.size();
  const int64_t first = count > 1 ? arguments.Get(0).Integer() : 0;
  const int64_t stop = arguments.Get(count > 1 ? 1 : 0).Integer();
  const int64_t step = count > 2 ? arguments.Get(2).Integer() : 1;
  if (step == 0) throw Error("a range's step is zero");
  __extension__ using Wide = __int128;
  const Wide length = std::max<Wide>((Wide{stop} - first + step - (step > 0 ? 1 : -1)) / step, 0);
  if (length > kMaxLength) throw Error("a range has over ", WithCommas(kMaxLength), " items");
  heap.Step(static_cast<int64_t>(length));
  heap.Reserve(length, sizeof(Value));
  std::vector<Value> items;
  items.reserve(length);
  for (int index = 0; index < length; ++index)
    items.emplace_back(static_cast<int64_t>(first + Wide{step} * index));
  return heap.NewSequence(std::move(items));
}

Value FormatNow(Heap& heap, std::string_view format) {
  heap.Scan(format);
  std::tm local{};
  localtime_r(&heap.now, &local);
  std::array<char, 256> text;
  const size_t length =
      std::strftime(text.data(), text.size(), std::string(format).c_str(), &local);
  heap.Step(100);
  heap.Reserve(length, 1);
  return heap.NewString({text.data(), length});
}

}  // namespace

bool IsPythonSpace(char32_t character) {
  return unicode::IsWhiteSpace(character) || (character >= 0x1C && character <= 0x1F);
}

bool HasMethod(Value object, std::string_view name) {
  if (object.Is<Dict>()) return IsOneOf(name, {"get", "items", "keys", "values"});
  return object.IsString() &&
         IsOneOf(name, {"capitalize", "endswith", "join", "lower", "lstrip", "replace", "rstrip",
                        "split", "startswith", "strip", "title", "upper"});
}

Value CallMethod(Heap& heap, Value object, std::string_view name, const Arguments& arguments) {
  if (!HasMethod(object, name)) {
    throw Error("the method '", AbslView(name), "' is not supported on ", object.Describe());
  }
  return object.IsString() ? CallStringMethod(heap, object.String(), name, arguments)
                           : CallDictMethod(heap, *object.As<Dict>()->entries, name, arguments);
}

bool IsGlobalFunction(std::string_view name) {
  return IsOneOf(name, {"dict", "namespace", "raise_exception", "range", "strftime_now"});
}

Value CallGlobalFunction(Heap& heap, std::string_view name, const Arguments& arguments) {
  const Value first = arguments.Get(0, "message");
  if (name == "raise_exception") throw Error(AbslView(ToText(heap, first)));
  if (name == "range") return Range(heap, arguments);
  if (name == "strftime_now") return FormatNow(heap, first.String());
  Entries entries;
  if (!arguments.positional.empty()) {
    if (!first.Is<Dict>()) throw Error("expected a mapping, not ", first.Describe());
    entries = *first.As<Dict>()->entries;
  }
  for (const auto& [key, value] : arguments.named) SetEntry(heap, entries, key, value);
  Entries* const stored = heap.NewEntries(std::move(entries));
  return name == "dict" ? Value(Dict{stored}) : Namespace{stored};
}

}  // namespace cohort::jinja
