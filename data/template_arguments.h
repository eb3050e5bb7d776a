#pragma once

#include <google/protobuf/struct.pb.h>

#include "runtime/base/json.h"

namespace cohort {

// A job's chat_template_kwargs. A Struct's order is arbitrary and a template may print the keys, so
// they are sorted.
Json TemplateArguments(const google::protobuf::Struct& fields);

}  // namespace cohort
