#include <google/protobuf/descriptor.h>
#include <google/protobuf/struct.pb.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "job/file/document.h"
#include "job/file/job_file.h"

// Writes the YAML by hand, because yaml-cpp's emitter leaves text such as "true" unquoted and
// prints 2e-5 with seventeen digits. The result reads the same in YAML 1.1 and 1.2.
namespace cohort {
namespace {

namespace pb = google::protobuf;

bool ReadsAsItself(const std::string& text) {
  const auto is_safe = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_./-", c);
  };
  return !text.empty() && (absl::ascii_isalpha(text[0]) || text[0] == '/') &&
         std::ranges::all_of(text, is_safe) && !Node{.text = text}.AsBool() &&
         !absl::EqualsIgnoreCase(text, "null");
}

std::string Text(const std::string& text) {
  if (ReadsAsItself(text)) return text;
  std::map<std::string, std::string> escapes = {
      {"\"", "\\\""},    {"\\", "\\\\"},        {"\n", "\\n"},         {"\t", "\\t"},
      {"\x7F", "\\x7f"}, {"\u2028", "\\u2028"}, {"\u2029", "\\u2029"}, {"\uFEFF", "\\ufeff"},
  };
  for (char c = 0; c < ' '; ++c) {
    escapes.emplace(std::string(1, c), absl::StrFormat("\\x%02x", c));
    escapes.emplace(std::string{'\xC2', static_cast<char>(0x80 + c)},
                    absl::StrFormat("\\x%02x", 0x80 + c));
  }
  return absl::StrCat("\"", absl::StrReplaceAll(text, escapes), "\"");
}

// The shortest digits that read back exactly. YAML 1.1 needs a point before an exponent.
std::string Number(double value, bool point_if_whole) {
  std::array<char, 32> buffer;
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), value).ptr);
  if (absl::StrContains(text, '.')) return text;
  if (const size_t exponent = text.find('e'); exponent != std::string::npos) {
    return text.insert(exponent, ".0");
  }
  return point_if_whole ? text + ".0" : text;
}

std::string Flow(const pb::Value& value);

std::string Flow(const pb::Struct& object) {
  std::map<std::string, std::string> sorted;
  for (const auto& [key, value] : object.fields()) sorted[Text(key)] = Flow(value);
  return absl::StrCat("{", absl::StrJoin(sorted, ", ", absl::PairFormatter(": ")), "}");
}

std::string Flow(const pb::Value& value) {
  if (value.has_struct_value()) return Flow(value.struct_value());
  if (value.has_string_value()) return Text(value.string_value());
  if (value.has_number_value()) return Number(value.number_value(), /*point_if_whole=*/false);
  if (value.has_bool_value()) return value.bool_value() ? "true" : "false";
  if (!value.has_list_value()) return "null";
  std::vector<std::string> items;
  for (const pb::Value& item : value.list_value().values()) items.push_back(Flow(item));
  return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
}

std::string Scalar(const pb::Message& message, const pb::FieldDescriptor* field) {
  const pb::Reflection& reflection = *message.GetReflection();
  if (field->is_repeated()) {
    std::vector<std::string> items;
    items.reserve(reflection.FieldSize(message, field));
    for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
      items.push_back(field->type() == field->TYPE_STRING
                          ? Text(reflection.GetRepeatedString(message, field, i))
                          : std::to_string(reflection.GetRepeatedInt32(message, field, i)));
    }
    return absl::StrCat("[", absl::StrJoin(items, ", "), "]");
  }
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return std::to_string(reflection.GetInt32(message, field));
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return std::to_string(reflection.GetInt64(message, field));
    case pb::FieldDescriptor::CPPTYPE_UINT64:
      return std::to_string(reflection.GetUInt64(message, field));
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return Number(reflection.GetDouble(message, field), /*point_if_whole=*/true);
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      return reflection.GetBool(message, field) ? "true" : "false";
    default:
      return Text(reflection.GetString(message, field));
  }
}

std::vector<std::string> Lines(const pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  std::vector<const pb::FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  std::vector<std::string> lines;
  for (const pb::FieldDescriptor* const field : fields) {
    const std::string key = field->name() + ":";
    if (field->message_type() == nullptr) {
      lines.push_back(absl::StrCat(key, " ", Scalar(message, field)));
    } else if (field->message_type() == pb::Struct::descriptor()) {
      const auto& object = static_cast<const pb::Struct&>(reflection.GetMessage(message, field));
      lines.push_back(absl::StrCat(key, " ", Flow(object)));
    } else if (field->is_repeated()) {
      lines.push_back(key);
      for (int i = 0; i < reflection.FieldSize(message, field); ++i) {
        const char* indent = "  - ";
        for (const std::string& line : Lines(reflection.GetRepeatedMessage(message, field, i))) {
          lines.push_back(std::exchange(indent, "    ") + line);
        }
      }
    } else {
      const std::vector<std::string> inner = Lines(reflection.GetMessage(message, field));
      lines.push_back(inner.empty() ? key + " {}" : key);
      for (const std::string& line : inner) lines.push_back("  " + line);
    }
  }
  return lines;
}

}  // namespace

std::string JobToYaml(const v1::JobSpec& job) {
  v1::JobSpec shown = job;
  for (v1::RewardSpec& reward : *shown.mutable_rewards()) reward.clear_token();
  shown.clear_tool_schemas();
  if (job.has_chat_template()) shown.clear_chat_template_text();
  return absl::StrJoin(Lines(shown), "\n") + "\n";
}

}  // namespace cohort
