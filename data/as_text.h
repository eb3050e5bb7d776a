#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"
#include "text/tokenizer.h"

// Keeps the control tokens that a row spells as text, by a divider inside each, across which
// Tokenizer::Encode matches none.
namespace cohort {

// One of Unicode's noncharacters that the row does not use.
absl::StatusOr<std::string> ChooseDivider(std::initializer_list<absl::string_view> texts);

Json KeptAsText(const Json& value, const Tokenizer& tokenizer, const std::string& divider);

// Some tokenizers have a thought's marks as control tokens. An assistant does write those.
Json MessagesAsText(const Json& messages, const Tokenizer& tokenizer, const std::string& divider);

}  // namespace cohort
