#include <algorithm>
#include <cmath>

#include "runtime/base/strings.h"
#include "text/jinja/builtins.h"
#include "text/unicode/unicode.h"

namespace cohort::jinja {
namespace {

[[noreturn]] void FailOperator(std::string_view symbol, Value left, Value right) {
  throw Error("cannot apply '", AbslView(symbol), "' to ", left.Describe(), " and ",
              right.Describe());
}

bool AreAlikeSequences(Value left, Value right) {
  return left.Is<Sequence>() && right.Is<Sequence>() &&
         left.As<Sequence>()->kind == right.As<Sequence>()->kind;
}

Value FloatArithmetic(std::string_view symbol, double left, double right) {
  if (symbol == "+") return left + right;
  if (symbol == "-") return left - right;
  if (symbol == "*") return left * right;
  if (symbol == "**") return std::pow(left, right);
  if (right == 0) throw Error("division by zero");
  if (symbol == "/") return left / right;
  double rest = std::fmod(left, right);
  if (rest != 0 && (rest < 0) != (right < 0)) rest += right;
  return symbol == "%" ? rest : std::round((left - rest) / right);
}

int64_t IntegerArithmetic(Heap& heap, std::string_view symbol, int64_t left, int64_t right) {
  __extension__ using Wide = __int128;
  const auto narrow = [](Wide value) {
    if (value != static_cast<int64_t>(value)) throw Error("an integer does not fit in 64 bits");
    return static_cast<int64_t>(value);
  };
  if (symbol == "+") return narrow(Wide{left} + right);
  if (symbol == "-") return narrow(Wide{left} - right);
  if (symbol == "*") return narrow(Wide{left} * right);
  if (symbol == "**") {
    int64_t power = 1;
    for (int64_t i = 0; i < right; ++i, heap.Step()) power = narrow(Wide{power} * left);
    return power;
  }
  if (right == 0) throw Error("division by zero");
  const Wide rest = (Wide{left} % right + right) % right;
  return narrow(symbol == "%" ? rest : (left - rest) / right);
}

// Joins `copies` times over the strings or sequences in `parts`, which are of one kind.
Value Concatenate(Heap& heap, std::initializer_list<Value> parts, int64_t copies = 1) {
  std::string text;
  std::vector<Value> items;
  for (int64_t copy = 0; copy < copies; ++copy, heap.Step()) {
    for (const Value& part : parts) {
      if (part.IsString()) {
        heap.Append(text, part.String());
      } else {
        for (const Value& item : Iterate(heap, part)) heap.Append(items, item);
      }
    }
  }
  const auto* sequence = parts.begin()->As<Sequence>();
  return sequence != nullptr ? heap.NewSequence(std::move(items), sequence->kind)
                             : heap.NewString(std::move(text));
}

bool Contains(Heap& heap, Value container, Value item) {
  if (container.IsString()) {
    heap.Scan(container.String());
    return unicode::Find(container.String(), item.String()) != std::string_view::npos;
  }
  if (const auto* dict = container.As<Dict>())
    return FindEntry(heap, *dict->entries, item) != nullptr;
  return std::ranges::any_of(Iterate(heap, container),
                             [&](Value other) { return Equal(heap, item, other); });
}

Value LoopAttribute(const Loop& loop, std::string_view name) {
  const int64_t length = std::ssize(*loop.items);
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return loop.index == length - 1;
  if (name == "length") return length;
  if (name == "revindex") return length - loop.index;
  if (name == "revindex0") return length - loop.index - 1;
  if (name == "previtem" && loop.index > 0) return (*loop.items)[loop.index - 1];
  if (name == "nextitem" && loop.index + 1 < length) return (*loop.items)[loop.index + 1];
  return Undefined{name};
}

void CheckDefined(Value object) {
  if (object.Is<Undefined>()) throw Error("cannot look inside ", object.Describe());
}

}  // namespace

bool Equal(Heap& heap, Value left, Value right) {
  const Heap::Level level(heap);
  if (left.IsString() && right.IsString()) {
    if (left.String().size() == right.String().size()) heap.Scan(left.String());
    return left.String() == right.String();
  }
  if (left.IsInteger() && right.IsInteger()) return left.Integer() == right.Integer();
  if (left.IsNumber() && right.IsNumber()) return left.Number() == right.Number();
  if (AreAlikeSequences(left, right)) {
    return std::ranges::equal(Iterate(heap, left), Iterate(heap, right),
                              [&](Value a, Value b) { return Equal(heap, a, b); });
  }
  if (left.Is<Dict>() && right.Is<Dict>()) {
    const Entries& ours = *left.As<Dict>()->entries;
    const Entries& theirs = *right.As<Dict>()->entries;
    return ours.size() == theirs.size() && std::ranges::all_of(ours, [&](const auto& entry) {
             const Value* const other = FindEntry(heap, theirs, entry.first);
             return other != nullptr && Equal(heap, entry.second, *other);
           });
  }
  return left.IsMissing() && right.IsMissing() && left.Is<None>() == right.Is<None>();
}

bool Less(Heap& heap, Value left, Value right) {
  if (left.IsString() && right.IsString()) {
    heap.Scan(left.String());
    return left.String() < right.String();
  }
  heap.Step();
  if (left.IsInteger() && right.IsInteger()) return left.Integer() < right.Integer();
  if (!left.IsNumber() || !right.IsNumber()) FailOperator("<", left, right);
  return left.Number() < right.Number();
}

Value ApplyOperator(Heap& heap, std::string_view symbol, Value left, Value right) {
  if (symbol == "==") return Equal(heap, left, right);
  if (symbol == "!=") return !Equal(heap, left, right);
  if (symbol == "<") return Less(heap, left, right);
  if (symbol == ">") return Less(heap, right, left);
  if (symbol == "<=") return Less(heap, left, right) || Equal(heap, left, right);
  if (symbol == ">=") return Less(heap, right, left) || Equal(heap, left, right);
  if (symbol == "in") return Contains(heap, right, left);
  if (symbol == "not in") return !Contains(heap, right, left);
  if (symbol == "~") return Concatenate(heap, {ToText(heap, left), ToText(heap, right)});
  if (left.IsNumber() && right.IsNumber()) {
    const bool whole = left.IsInteger() && right.IsInteger() && symbol != "/" &&
                       (symbol != "**" || right.Integer() >= 0);
    return whole ? IntegerArithmetic(heap, symbol, left.Integer(), right.Integer())
                 : FloatArithmetic(symbol, left.Number(), right.Number());
  }
  if (symbol == "+" && ((left.IsString() && right.IsString()) || AreAlikeSequences(left, right))) {
    return Concatenate(heap, {left, right});
  }
  if (symbol == "*") {
    if (left.IsInteger()) std::swap(left, right);
    if (right.IsInteger() && (left.IsString() || left.Is<Sequence>())) {
      return Concatenate(heap, {left}, right.Integer());
    }
  }
  FailOperator(symbol, left, right);
}

const std::vector<Value>& Iterate(Heap& heap, Value value) {
  if (const auto* sequence = value.As<Sequence>()) return *sequence->items;
  std::vector<Value> items;
  if (const auto* dict = value.As<Dict>()) {
    for (const auto& entry : *dict->entries) heap.Append(items, entry.first);
  } else if (value.IsString()) {
    const std::string_view text = value.String();
    for (size_t start = 0, end = 0; start < text.size(); start = end) {
      unicode::Next(text, end);
      heap.Append(items, text.substr(start, end - start));
    }
  } else if (!value.Is<Undefined>()) {
    throw Error("cannot loop over ", value.Describe());
  }
  return *heap.NewSequence(std::move(items)).As<Sequence>()->items;
}

const Value* FindEntry(Heap& heap, const Entries& entries, Value key) {
  // Most of a rendering is the search for names, of which most differ in length.
  const auto* const text = key.As<std::string_view>();
  int64_t passed = 0;
  const auto found = std::ranges::find_if(entries, [&](const std::pair<Value, Value>& entry) {
    const auto* const name = entry.first.As<std::string_view>();
    if (text == nullptr || name == nullptr || name->size() == text->size())
      return Equal(heap, entry.first, key);
    ++passed;
    return false;
  });
  heap.Step(passed);
  return found == entries.end() ? nullptr : &found->second;
}

void SetEntry(Heap& heap, Entries& entries, Value key, Value value) {
  for (auto& entry : entries) {
    if (!Equal(heap, entry.first, key)) continue;
    entry.second = value;
    return;
  }
  entries.emplace_back(key, value);
}

Value GetAttribute(Heap& heap, Value object, std::string_view name) {
  return HasMethod(object, name) ? Function{name} : GetItem(heap, object, name);
}

Value GetItem(Heap& heap, Value object, Value key) {
  CheckDefined(object);
  if (key.IsInteger() && (object.IsString() || object.Is<Sequence>())) {
    const std::vector<Value>& items = Iterate(heap, object);
    const int64_t index = key.Integer() + (key.Integer() < 0 ? std::ssize(items) : 0);
    return index >= 0 && index < std::ssize(items) ? items[index] : Undefined();
  }
  const Value* found = nullptr;
  if (const auto* dict = object.As<Dict>()) found = FindEntry(heap, *dict->entries, key);
  if (const auto* space = object.As<Namespace>()) found = FindEntry(heap, *space->entries, key);
  if (found != nullptr) return *found;
  if (!key.IsString()) return Undefined();
  if (const auto* loop = object.As<Loop>()) return LoopAttribute(*loop, key.String());
  if (HasMethod(object, key.String())) return Function{key.String()};
  return Undefined{key.String()};
}

Value Slice(Heap& heap, Value object, Value start, Value stop, Value step) {
  if (!object.IsString() && !object.Is<Sequence>()) throw Error("cannot slice ", object.Describe());
  const std::vector<Value>& items = Iterate(heap, object);
  const int64_t size = std::ssize(items);
  const int64_t stride = step.IsMissing() ? 1 : std::clamp(step.Integer(), -size - 1, size + 1);
  if (stride == 0) throw Error("a slice's step is zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + size;
  const auto bound = [&](Value given, int64_t fallback) {
    if (given.IsMissing()) return fallback;
    return std::clamp(given.Integer() + (given.Integer() < 0 ? size : 0), lowest, highest);
  };
  const int64_t end = bound(stop, stride > 0 ? highest : lowest);
  std::string text;
  std::vector<Value> taken;
  for (int64_t at = bound(start, stride > 0 ? lowest : highest); stride > 0 ? at < end : at > end;
       at += stride) {
    if (object.IsString()) {
      heap.Append(text, items[at].String());
    } else {
      heap.Append(taken, items[at]);
    }
  }
  return object.IsString() ? heap.NewString(std::move(text))
                           : heap.NewSequence(std::move(taken), object.As<Sequence>()->kind);
}

}  // namespace cohort::jinja
