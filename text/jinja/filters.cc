#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/numbers.h"
#include "runtime/base/strings.h"
#include "text/jinja/builtins.h"
#include "text/unicode/unicode.h"

namespace cohort::jinja {
namespace {

using std::operator""sv;

Arguments After(size_t skipped, Arguments arguments) {
  auto& positional = arguments.positional;
  positional.erase(positional.begin(), positional.begin() + std::min(skipped, positional.size()));
  return arguments;
}

// Follows a path such as "function.name". A missing path gives the item itself.
Value Follow(Heap& heap, Value item, Value path, Value fallback = {}) {
  const auto get = [&](Value key) {
    const Value found = GetItem(heap, item, key);
    return found.Is<Undefined>() && !fallback.IsMissing() ? fallback : found;
  };
  if (!path.IsString()) return path.IsMissing() ? item : get(path);
  for (const Value& part : Iterate(heap, CallMethod(heap, path, "split", {{"."sv}}))) {
    int64_t index = 0;
    item = get(absl::SimpleAtoi(AbslView(part.String()), &index) ? index : part);
  }
  return item;
}

int64_t Length(Heap& heap, Value subject) {
  if (!subject.IsString()) return std::ssize(Iterate(heap, subject));
  heap.Scan(subject.String());
  return std::ssize(subject.String()) -
         std::ranges::count_if(subject.String(), unicode::IsContinuation);
}

// select, reject, selectattr and rejectattr.
Value Select(Heap& heap, std::string_view name, Value subject, const Arguments& arguments) {
  const size_t test_position = name.ends_with("attr") ? 1 : 0;
  const Value path = test_position == 1 ? arguments.Get(0) : Undefined();
  const Value test = arguments.Get(test_position);
  const Arguments test_arguments = After(test_position + 1, arguments);
  std::vector<Value> kept;
  for (const Value& item : Iterate(heap, subject.Truthy() ? subject : Undefined())) {
    heap.Step();
    const Value tested = Follow(heap, item, path);
    const bool passes =
        test.IsMissing() ? tested.Truthy() : ApplyTest(heap, test.String(), tested, test_arguments);
    if (passes == name.starts_with("select")) heap.Append(kept, item);
  }
  return heap.NewSequence(std::move(kept), Sequence::kGenerator);
}

Value Map(Heap& heap, Value subject, const Arguments& arguments) {
  const Arguments filter_arguments = After(1, arguments);
  std::vector<Value> mapped;
  for (const Value& item : Iterate(heap, subject.Truthy() ? subject : Undefined())) {
    if (!arguments.positional.empty()) {
      heap.Append(mapped, ApplyFilter(heap, arguments.Get(0).String(), item, filter_arguments));
      continue;
    }
    heap.Append(mapped,
                Follow(heap, item, arguments.Get(0, "attribute"), arguments.Get(0, "default")));
  }
  return heap.NewSequence(std::move(mapped), Sequence::kGenerator);
}

// What an item is compared by when sorting or dropping repeats.
Value SortKey(Heap& heap, Value item, Value path, Value case_sensitive) {
  const Value key = Follow(heap, item, path);
  return key.IsString() && !case_sensitive.Truthy() ? CallMethod(heap, key, "lower", {}) : key;
}

Value Sort(Heap& heap, Value subject, Value path, Value case_sensitive, Value reverse) {
  Entries keyed;
  for (const Value& item : Iterate(heap, subject)) {
    heap.Reserve(2, sizeof(Value));
    keyed.emplace_back(SortKey(heap, item, path, case_sensitive), item);
  }
  std::ranges::stable_sort(keyed, [&](const auto& a, const auto& b) {
    return reverse.Truthy() ? Less(heap, b.first, a.first) : Less(heap, a.first, b.first);
  });
  std::vector<Value> sorted;
  for (const auto& entry : keyed) heap.Append(sorted, entry.second);
  return heap.NewSequence(std::move(sorted));
}

Value Unique(Heap& heap, Value subject, const Arguments& arguments) {
  Entries seen;
  std::vector<Value> kept;
  for (const Value& item : Iterate(heap, subject)) {
    const Value key =
        SortKey(heap, item, arguments.Get(1, "attribute"), arguments.Get(0, "case_sensitive"));
    if (FindEntry(heap, seen, key) != nullptr) continue;
    seen.emplace_back(key, item);
    heap.Append(kept, item);
  }
  return heap.NewSequence(std::move(kept), Sequence::kGenerator);
}

Value Join(Heap& heap, Value subject, const Arguments& arguments) {
  std::vector<Value> texts;
  for (const Value& item : Iterate(heap, subject)) {
    heap.Append(texts, ToText(heap, Follow(heap, item, arguments.Get(1, "attribute"))));
  }
  return CallMethod(heap, ToText(heap, arguments.Get(0, "d")), "join",
                    {{heap.NewSequence(std::move(texts))}});
}

Value Indent(Heap& heap, Value subject, const Arguments& arguments) {
  Value margin = arguments.Get(0, "width");
  if (!margin.IsString())
    margin = ApplyOperator(heap, "*", " "sv, margin.IsMissing() ? int64_t{4} : margin);
  const std::vector<Value>& lines = Iterate(heap, CallMethod(heap, subject, "split", {{"\n"sv}}));
  std::string text;
  for (const Value& line : lines) {
    const bool first = &line == lines.data();
    if (!first) heap.Append(text, "\n");
    if (first ? arguments.Get(1, "first").Truthy()
              : line.Truthy() || arguments.Get(2, "blank").Truthy()) {
      heap.Append(text, margin.String());
    }
    heap.Append(text, line.String());
  }
  return heap.NewString(std::move(text));
}

Value ToNumber(Heap& heap, Value subject, bool whole, Value fallback) {
  if (subject.Is<Undefined>()) throw Error("expected a number, not ", subject.Describe());
  if (whole && subject.IsInteger()) return subject.Integer();
  double number = subject.IsNumber() ? subject.Number() : 0;
  if (subject.IsString()) heap.Scan(subject.String());
  if (!subject.IsNumber() &&
      !(subject.IsString() && absl::SimpleAtod(AbslView(subject.String()), &number))) {
    if (!fallback.Is<Undefined>()) return fallback;
    number = 0;
  }
  if (!whole) return number;
  if (!(std::abs(number) < 0x1p53)) throw Error("a number is too large for an integer");
  return static_cast<int64_t>(number);
}

Value ApplySequenceFilter(Heap& heap, std::string_view name, Value subject,
                          const Arguments& arguments) {
  if (name == "length" || name == "count") return Length(heap, subject);
  if (name == "join") return Join(heap, subject, arguments);
  if (name == "map") return Map(heap, subject, arguments);
  if (name == "unique") return Unique(heap, subject, arguments);
  if (name == "select" || name == "selectattr" || name == "reject" || name == "rejectattr") {
    return Select(heap, name, subject, arguments);
  }
  if (name == "list") return Sequence{&Iterate(heap, subject), Sequence::kList};
  if (name == "first" || name == "last") {
    return GetItem(heap, ApplyFilter(heap, "list", subject, {}), int64_t{name == "first" ? 0 : -1});
  }
  if (name == "reverse") {
    const Value items =
        subject.IsString() ? subject : Sequence{&Iterate(heap, subject), Sequence::kGenerator};
    return Slice(heap, items, None(), None(), int64_t{-1});
  }
  if (name == "items") {
    const Value pairs = subject.Is<Undefined>() ? subject : CallMethod(heap, subject, "items", {});
    return Sequence{&Iterate(heap, pairs), Sequence::kGenerator};
  }
  if (name == "sort") {
    return Sort(heap, subject, arguments.Get(2, "attribute"), arguments.Get(1, "case_sensitive"),
                arguments.Get(0, "reverse"));
  }
  if (name == "dictsort") {
    const int64_t by = Equal(heap, arguments.Get(1, "by"), "value"sv) ? 1 : 0;
    return Sort(heap, CallMethod(heap, subject, "items", {}), by,
                arguments.Get(0, "case_sensitive"), arguments.Get(2, "reverse"));
  }
  throw Error("the filter '", AbslView(name), "' is not supported");
}

}  // namespace

Value ApplyFilter(Heap& heap, std::string_view name, Value subject, const Arguments& arguments) {
  const Heap::Level level(heap);
  if (name == "trim") return CallMethod(heap, ToText(heap, subject), "strip", arguments);
  if (name == "lower" || name == "upper" || name == "capitalize" || name == "title" ||
      name == "replace") {
    return CallMethod(heap, ToText(heap, subject), name, arguments);
  }
  if (name == "string" || name == "safe") return ToText(heap, subject);
  if (name == "tojson") return ToJson(heap, subject, arguments);
  if (name == "indent") return Indent(heap, subject, arguments);
  if (name == "int" || name == "float")
    return ToNumber(heap, subject, name == "int", arguments.Get(0, "default"));
  if (name == "default" || name == "d") {
    const bool lacking =
        arguments.Get(1, "boolean").Truthy() ? !subject.Truthy() : subject.Is<Undefined>();
    if (!lacking) return subject;
    return arguments.positional.empty() && arguments.named.empty()
               ? ""sv
               : arguments.Get(0, "default_value");
  }
  return ApplySequenceFilter(heap, name, subject, arguments);
}

bool ApplyTest(Heap& heap, std::string_view name, Value subject, const Arguments& arguments) {
  if (name == "defined") return !subject.Is<Undefined>();
  if (name == "undefined") return subject.Is<Undefined>();
  if (name == "none") return subject.Is<None>();
  if (name == "string") return subject.IsString();
  if (name == "mapping") return subject.Is<Dict>();
  if (name == "boolean") return subject.Is<bool>();
  if (name == "true" || name == "false")
    return subject.Is<bool>() && subject.Truthy() == (name == "true");
  if (name == "integer") return subject.Is<int64_t>();
  if (name == "float") return subject.Is<double>();
  if (name == "number") return subject.IsNumber();
  if (name == "iterable" || name == "sequence") {
    if (const auto* sequence = subject.As<Sequence>()) {
      return name == "iterable" || sequence->kind != Sequence::kGenerator;
    }
    return subject.IsString() || subject.Is<Dict>() || subject.Is<Undefined>();
  }
  if (name == "odd" || name == "even") return (subject.Integer() % 2 == 0) == (name == "even");
  if (name == "divisibleby") return !ApplyOperator(heap, "%", subject, arguments.Get(0)).Truthy();
  constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"equalto", "=="}, {"eq", "=="}, {"ne", "!="}, {"lt", "<"},
      {"le", "<="},      {"gt", ">"},  {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : kComparisons) {
    if (name == word || name == symbol)
      return ApplyOperator(heap, symbol, subject, arguments.Get(0)).Truthy();
  }
  throw Error("the test '", AbslView(name), "' is not supported");
}

}  // namespace cohort::jinja
