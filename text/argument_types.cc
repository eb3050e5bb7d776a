#include "text/argument_types.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "runtime/base/json.h"
#include "text/literals.h"

namespace cohort {
namespace {

enum class ValueType { kString, kInteger, kNumber, kBoolean, kNull, kArray, kObject };

// JSON Schema's names, and those of Python and of public sets of tools.
constexpr std::pair<ValueType, absl::string_view> kTypeNames[] = {
    {ValueType::kString, "string str text"},
    {ValueType::kInteger, "integer int long"},
    {ValueType::kNumber, "number float double"},
    {ValueType::kBoolean, "boolean bool"},
    {ValueType::kNull, "null none"},
    {ValueType::kArray, "array list tuple"},
    {ValueType::kObject, "object dict"}};

ValueType TypeOfValue(const Json& value) {
  using enum ValueType;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  if (value.is_number() || value.is_binary()) return value.is_number_float() ? kNumber : kInteger;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

// Null if there is none.
const Json& MemberOf(const Json& object, const std::string& name) {
  static const Json nothing;
  return object.contains(name) ? object[name] : nothing;
}

// A tuple has a schema for each place, under the name of a newer draft or of an older.
const Json& ItemOf(const Json& form, size_t place) {
  for (const char* name : {"prefixItems", "items"}) {
    const Json& list = MemberOf(form, name);
    if (list.is_array() && place < list.size()) return list[place];
  }
  return MemberOf(form, "items");
}

// A schema with its unions and references spelt out.
class ValueSchema {
 public:
  ValueSchema(const Json& schema, const Json& root) : root_(root) { Add(schema); }

  Json Typed(Json value, bool is_bare, bool has_bare_members = false) const {
    if (value.is_string() && std::ranges::count(choices_, value) == 0 &&
        (is_bare || !Allows(ValueType::kString))) {
      if (std::optional<Json> read = Read(value.get<std::string>(), is_bare)) value = *read;
    }
    if ((value.is_number() || value.is_binary()) && Allows(ValueType::kString) &&
        !Allows(TypeOfValue(value)))
      return ExactJson(value);
    if (!value.is_structured()) return value;
    size_t place = 0;
    for (const auto& [key, item] : value.items()) {
      ValueSchema inner(Json(), root_);
      for (const Json* form : forms_) {
        const Json& named = MemberOf(MemberOf(*form, "properties"), key);
        inner.Add(value.is_array()  ? ItemOf(*form, place)
                  : named.is_null() ? MemberOf(*form, "additionalProperties")
                                    : named);
      }
      item = inner.Typed(std::move(item), has_bare_members);
      ++place;
    }
    return value;
  }

 private:
  // References may form a cycle, or a long chain.
  static constexpr size_t kMostForms = 256;

  void Add(const Json& form) {
    if (!form.is_object() || forms_.size() == kMostForms || std::ranges::count(forms_, &form) > 0)
      return;
    forms_.push_back(&form);
    for (const Json& name : MemberOf(form, "type")) AddType(name);  // One text visits itself.
    for (const Json& choice : MemberOf(form, "enum")) AddChoice(choice);
    if (form.contains("const")) AddChoice(form["const"]);
    is_nullable_ |= MemberOf(form, "nullable") == true;
    for (const char* name : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& part : MemberOf(form, name)) Add(part);
    }
    if (const Json& path = MemberOf(form, "$ref"); path.is_string()) {
      const Json* target = &root_;
      for (const absl::string_view step : absl::StrSplit(path.get_ref<const std::string&>(), '/')) {
        if (step != "#") target = &MemberOf(*target, std::string(step));
      }
      Add(*target);
    }
  }

  void AddType(const Json& name) {
    const std::string lower =
        name.is_string() ? absl::AsciiStrToLower(name.get<std::string>()) : "";
    for (const auto& [type, names] : kTypeNames) {
      for (const absl::string_view known : absl::StrSplit(names, ' ')) {
        if (known == lower) types_.insert(type);
      }
    }
  }

  void AddChoice(const Json& choice) {
    types_.insert(TypeOfValue(choice));
    if (choice.is_string()) choices_.push_back(choice);
  }

  bool Allows(ValueType type) const {
    return types_.contains(type) || (type == ValueType::kNull && is_nullable_) ||
           (type == ValueType::kInteger && types_.contains(ValueType::kNumber));
  }

  std::optional<Json> Read(absl::string_view text, bool is_bare) const {
    using enum ValueType;
    text = absl::StripAsciiWhitespace(text);
    absl::string_view rest = text;
    // With no type to go by, only what is surely no text is read.
    const bool is_word = std::ranges::all_of(text, absl::ascii_isalpha);
    std::optional<Json> value =
        types_.empty() && !is_word ? TakeJsonLiteral(rest) : TakeLiteral(rest);
    if (!rest.empty()) value.reset();
    if (types_.empty()) return is_bare ? value : std::nullopt;
    if (value && !value->is_string() && Allows(TypeOfValue(*value))) return value;
    if (Allows(kString)) return std::nullopt;
    if (value && value->is_null()) return value;  // A parameter that has None as its default.
    if (int64_t whole = 0; Allows(kInteger) && absl::SimpleAtoi(text, &whole)) return Json(whole);
    if (double number = 0; absl::SimpleAtod(text, &number) && std::isfinite(number)) {
      if (Allows(kNumber)) return Json(number);
      if (Allows(kInteger) && number == std::trunc(number) && std::abs(number) < 0x1p53)
        return Json(static_cast<int64_t>(number));
    }
    if (bool on = false; Allows(kBoolean) && absl::SimpleAtob(text, &on)) return Json(on);
    // As in "5", with its quotes.
    if (is_bare && value && value->is_string()) return Read(value->get<std::string>(), false);
    return std::nullopt;
  }

  const Json& root_;
  std::vector<const Json*> forms_;
  std::set<ValueType> types_;
  std::vector<Json> choices_;
  bool is_nullable_ = false;
};

const Json& FunctionOfTool(const Json& tool) {
  return tool.contains("function") ? tool["function"] : tool;
}

}  // namespace

std::string NameOfTool(const Json& tool) {
  const Json& name = MemberOf(FunctionOfTool(tool), "name");
  return name.is_string() ? name.get<std::string>() : "";
}

const Json* FindFunction(const Json& tools, const std::string& name) {
  for (const Json& tool : tools) {
    if (NameOfTool(tool) == name) return &FunctionOfTool(tool);
  }
  return nullptr;
}

Json TypedArguments(Json arguments, const Json* function, bool are_bare) {
  static const Json unknown;
  const Json& schema = function == nullptr ? unknown : MemberOf(*function, "parameters");
  return ValueSchema(schema, schema).Typed(std::move(arguments), /*is_bare=*/false, are_bare);
}

}  // namespace cohort
