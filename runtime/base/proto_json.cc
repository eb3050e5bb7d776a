#include "runtime/base/proto_json.h"

#include <google/protobuf/util/json_util.h>

#include <stdexcept>

#include "runtime/base/status.h"

namespace cohort {

Json ToJson(const google::protobuf::Message& message, bool all_fields) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = all_fields;
  std::string text;
  const auto status = google::protobuf::util::MessageToJsonString(message, &text, options);
  if (!status.ok()) throw std::runtime_error(status.message().ToString());
  return Json::parse(text);
}

std::string ToJsonFile(const google::protobuf::Message& message) {
  return DumpJson(ToJson(message), /*indent=*/1) + "\n";
}

absl::Status FromJson(const std::string& text, google::protobuf::Message& message, bool strict) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = !strict;
  const auto status = google::protobuf::util::JsonStringToMessage(text, &message, options);
  return status.ok() ? absl::OkStatus() : InputError(status.message().ToString());
}

}  // namespace cohort
