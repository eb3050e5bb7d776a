#include "job/file/binder.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/struct.pb.h>

#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "job/file/hints.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

namespace pb = google::protobuf;
using Kind = Node::Kind;

constexpr int kMaxErrorsShown = 30;

std::string Place(absl::string_view file_name, int line) {
  return line == 0 ? "--set" : absl::StrCat(file_name, " line ", line);
}

std::string Shorten(const std::string& text) {
  return text.size() <= 60 ? text : ToValidUtf8(text.substr(0, 60)) + "...";
}

std::string Describe(const Node& node) {
  if (node.kind == Kind::kScalar) return absl::StrCat("\"", Shorten(node.text), "\"");
  return node.kind == Kind::kList ? "a list" : node.kind == Kind::kMap ? "a mapping" : "empty";
}

// One spelling for each value. An empty list or mapping is null.
std::string Spelling(const Node& node) {
  if (node.kind != Kind::kScalar) return node.children.empty() ? "null" : "";
  if (const std::optional<double> number = node.AsNumber()) return absl::StrCat(*number);
  if (const std::optional<bool> truth = node.AsBool()) return *truth ? "true" : "false";
  return node.text == "None" ? "null" : absl::AsciiStrToLower(node.text);
}

// Also reads 1e3 and 500.0, as far as a double holds them exactly.
template <typename Integer>
std::optional<Integer> AsInteger(const Node& node) {
  Integer value = 0;
  if (absl::SimpleAtoi(node.text, &value)) return value;
  const std::optional<double> number = node.AsNumber();
  if (!number || *number != std::floor(*number) || std::abs(*number) >= 0x1p53 ||
      !std::in_range<Integer>(static_cast<int64_t>(*number))) {
    return std::nullopt;
  }
  return static_cast<Integer>(*number);
}

void ToValue(const Node& node, pb::Value& value);

void ToStruct(const Node& node, pb::Struct& result) {
  for (const Node& child : node.children) ToValue(child, (*result.mutable_fields())[child.key]);
}

void ToValue(const Node& node, pb::Value& value) {
  if (node.kind == Kind::kNull) {
    value.set_null_value(pb::NULL_VALUE);
  } else if (node.kind == Kind::kMap) {
    ToStruct(node, *value.mutable_struct_value());
  } else if (node.kind == Kind::kList) {
    pb::ListValue& list = *value.mutable_list_value();
    for (const Node& child : node.children) ToValue(child, *list.add_values());
  } else if (!node.quoted && node.AsBool()) {
    value.set_bool_value(*node.AsBool());
  } else if (!node.quoted && node.AsNumber()) {
    value.set_number_value(*node.AsNumber());
  } else {
    value.set_string_value(node.text);
  }
}

// Sets a field that is no message, or adds to it. Returns what the value should be, if it is not.
std::string BindScalar(const Node& node, const pb::FieldDescriptor* field, pb::Message* message) {
  using pb::Reflection;
  const auto store = [&](const auto& value, auto set, auto add, std::string wanted) {
    if (node.kind != Kind::kScalar || !value) return wanted;
    (message->GetReflection()->*(field->is_repeated() ? add : set))(message, field, *value);
    return std::string();
  };
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return store(AsInteger<int32_t>(node), &Reflection::SetInt32, &Reflection::AddInt32,
                   AsInteger<int64_t>(node) ? "under 2^31" : "a whole number");
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return store(AsInteger<int64_t>(node), &Reflection::SetInt64, &Reflection::AddInt64,
                   "a whole number");
    case pb::FieldDescriptor::CPPTYPE_UINT64:
      return store(AsInteger<uint64_t>(node), &Reflection::SetUInt64, &Reflection::AddUInt64,
                   "a whole number from 0 to 2^64 - 1");
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return store(node.AsNumber(), &Reflection::SetDouble, &Reflection::AddDouble,
                   "a number such as 0.5 or 2e-5");
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      return store(node.AsBool(), &Reflection::SetBool, &Reflection::AddBool, "true or false");
    default:
      return store(std::optional(node.text), &Reflection::SetString, &Reflection::AddString,
                   "text (put it in quotes)");
  }
}

class Binder {
 public:
  explicit Binder(BoundJob& bound) : bound_(bound) {}

  void BindMessage(const Node& node, const std::string& prefix, pb::Message* message) {
    for (const Node& child : node.children) {
      const std::string path = prefix + Shorten(child.key);
      const pb::FieldDescriptor* const field = message->GetDescriptor()->FindFieldByName(child.key);
      if (field != nullptr) {
        BindField(child, path, field, message);
      } else if (SaysWhatCohortDoes(path, Spelling(child))) {
        continue;
      } else if (errors_.size() < kMaxErrorsShown) {
        Report(child, ExplainUnknownKey(prefix, Shorten(child.key), *message->GetDescriptor()));
      } else {
        ++errors_not_shown_;
      }
    }
  }

  absl::Status status() const {
    if (errors_.empty()) return absl::OkStatus();
    return InputError(
        absl::StrJoin(errors_, "\n"),
        errors_not_shown_ > 0 ? absl::StrCat("\nand ", errors_not_shown_, " more") : "");
  }

 private:
  void Report(const Node& node, absl::string_view problem) {
    if (errors_.size() >= kMaxErrorsShown) {
      ++errors_not_shown_;
      return;
    }
    errors_.push_back(absl::StrCat(Place(bound_.file_name, node.line), ": ", problem));
  }

  void BindField(const Node& node, const std::string& path, const pb::FieldDescriptor* field,
                 pb::Message* message) {
    const bool pythons_null = node.text == "None" && field->type() != field->TYPE_STRING;
    if (node.kind == Kind::kNull || pythons_null) return;
    bound_.lines[path] = node.line;
    if (const pb::OneofDescriptor* const oneof = field->real_containing_oneof()) {
      if (const auto* other = message->GetReflection()->GetOneofFieldDescriptor(*message, oneof)) {
        return Report(node, absl::StrCat(path, " cannot go with ", other->name(),
                                         ". Make it an item of its own in the list."));
      }
    }
    if (!field->is_repeated()) return BindValue(node, path, field, message);
    const bool is_list = node.kind == Kind::kList;
    for (size_t i = 0; i < (is_list ? node.children.size() : 1); ++i) {
      const Node& item = is_list ? node.children[i] : node;
      const std::string item_path = absl::StrCat(path, "[", i, "]");
      bound_.lines[item_path] = item.line;
      BindValue(item, item_path, field, message);
    }
  }

  void BindValue(const Node& node, const std::string& path, const pb::FieldDescriptor* field,
                 pb::Message* message) {
    const pb::Descriptor* const type = field->message_type();
    std::string wanted;
    if (type == nullptr) {
      wanted = BindScalar(node, field, message);
    } else if (node.kind != Kind::kMap) {
      const bool is_struct = type == pb::Struct::descriptor();
      wanted = absl::StrCat("a mapping such as {",
                            is_struct ? "enable_thinking" : type->field(0)->name(), ": ...}");
    } else {
      const pb::Reflection& reflection = *message->GetReflection();
      pb::Message* const inner = field->is_repeated() ? reflection.AddMessage(message, field)
                                                      : reflection.MutableMessage(message, field);
      if (type == pb::Struct::descriptor()) return ToStruct(node, *static_cast<pb::Struct*>(inner));
      return BindMessage(node, path + ".", inner);
    }
    if (wanted.empty()) return;
    Report(node, absl::StrCat(path, " is ", Describe(node), " but must be ", wanted, ".",
                              HintOnValue(path, node.text)));
  }

  BoundJob& bound_;
  std::vector<std::string> errors_;
  int errors_not_shown_ = 0;
};

}  // namespace

absl::Status BoundJob::Locate(const absl::Status& status) const {
  const absl::string_view message = status.message();
  const auto found = lines.find(std::string(message.substr(0, message.find_first_of(" :"))));
  return WithContext(status, found == lines.end() ? file_name : Place(file_name, found->second));
}

absl::StatusOr<BoundJob> BindJob(const Node& document, absl::string_view file_name) {
  BoundJob bound = {.file_name = std::string(file_name)};
  Binder binder(bound);
  binder.BindMessage(document, "", &bound.job);
  RETURN_IF_ERROR(binder.status());
  return bound;
}

}  // namespace cohort
