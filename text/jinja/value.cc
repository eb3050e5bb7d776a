#include "text/jinja/value.h"

#include <array>

#include "runtime/base/strings.h"

namespace cohort::jinja {
namespace {

constexpr size_t kMaxBytes = 256 << 20;

}  // namespace

bool Value::Truthy() const {
  if (IsMissing()) return false;
  if (IsNumber()) return Number() != 0;
  if (IsString()) return !String().empty();
  if (const auto* dict = As<Dict>()) return !dict->entries->empty();
  const auto* sequence = As<Sequence>();
  return sequence == nullptr || sequence->kind == Sequence::kGenerator || !sequence->items->empty();
}

int64_t Value::Integer() const {
  if (!IsInteger()) throw Error("expected an integer, not ", Describe());
  return Is<bool>() ? *As<bool>() : *As<int64_t>();
}

double Value::Number() const {
  if (!IsNumber()) throw Error("expected a number, not ", Describe());
  return Is<double>() ? *As<double>() : static_cast<double>(Integer());
}

void Value::FailString() const { throw Error("expected a string, not ", Describe()); }

std::string Value::Describe() const {
  if (const auto* undefined = As<Undefined>(); undefined != nullptr && !undefined->name.empty()) {
    return absl::StrCat("the undefined '", AbslView(undefined->name.substr(0, 100)), "'");
  }
  constexpr std::array kNames = {
      "an undefined value", "none",   "a boolean", "an integer",  "a float",
      "a string",           "a list", "a mapping", "a namespace", "a loop",
      "a function"};
  return kNames[value_.index()];
}

void Heap::FailLimit() const {
  if (steps_ > kMaxSteps) throw Error("the template takes over ", WithCommas(kMaxSteps), " steps");
  throw Error("the template nests over ", kMaxDepth, " levels deep");
}

void Heap::Reserve(size_t count, size_t bytes_each) {
  if (bytes_each != 0 && count > (kMaxBytes - bytes_) / bytes_each) {
    throw Error("the template needs over ", HumanBytes(kMaxBytes), " of memory");
  }
  bytes_ += count * bytes_each;
}

void Heap::Append(std::string& text, std::string_view more) {
  Step();
  Reserve(more.size(), 1);
  text += more;
}

void Heap::Append(std::vector<Value>& items, Value item) {
  Step();
  Reserve(1, sizeof(Value));
  items.push_back(item);
}

Value Heap::NewString(std::string text) {
  Reserve(2, sizeof(decltype(text)));
  return std::string_view(strings_.emplace_back(std::move(text)));
}

Value Heap::NewSequence(std::vector<Value> items, Sequence::Kind kind) {
  Reserve(2, sizeof(decltype(items)));
  return Sequence{&sequences_.emplace_back(std::move(items)), kind};
}

Entries* Heap::NewEntries(Entries entries) {
  Reserve(1 + entries.size(), sizeof(Entries::value_type));
  return &entries_.emplace_back(std::move(entries));
}

Value Arguments::Get(size_t position, std::string_view name) const {
  if (position < positional.size()) return positional[position];
  for (const auto& [given, value] : named) {
    if (given == name) return value;
  }
  return Undefined();
}

}  // namespace cohort::jinja
