#include "data/template_arguments.h"

#include <cmath>
#include <map>

namespace cohort {
namespace {

Json ToJson(const google::protobuf::Value& value) {
  if (value.has_bool_value()) return value.bool_value();
  if (value.has_string_value()) return value.string_value();
  if (value.has_struct_value()) return TemplateArguments(value.struct_value());
  if (value.has_number_value()) {
    const double number = value.number_value();
    const bool whole = number == std::trunc(number) && std::abs(number) < 0x1p53;
    return whole ? Json(static_cast<int64_t>(number)) : Json(number);
  }
  if (!value.has_list_value()) return nullptr;
  Json list = Json::array();
  for (const auto& item : value.list_value().values()) list.push_back(ToJson(item));
  return list;
}

}  // namespace

Json TemplateArguments(const google::protobuf::Struct& fields) {
  std::map<std::string, Json> sorted;
  for (const auto& [name, value] : fields.fields()) sorted[name] = ToJson(value);
  Json object = Json::object();
  for (auto& [name, value] : sorted) object[name] = std::move(value);
  return object;
}

}  // namespace cohort
