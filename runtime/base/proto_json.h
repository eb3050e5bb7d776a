#pragma once

#include <google/protobuf/message.h>

#include <string>

#include "absl/status/status.h"
#include "runtime/base/json.h"

namespace cohort {

// Protobuf's JSON, with the names of the .proto file. `all_fields` includes those at their default.
// Throws if the message nests too deeply.
Json ToJson(const google::protobuf::Message& message, bool all_fields = false);
// The same, indented.
std::string ToJsonFile(const google::protobuf::Message& message);

// Passes over unknown fields, such as a later release's, unless `strict`.
absl::Status FromJson(const std::string& text, google::protobuf::Message& message,
                      bool strict = false);

}  // namespace cohort
