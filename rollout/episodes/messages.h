#pragma once

#include <span>

#include "cohort/v1/environment.pb.h"
#include "cohort/v1/rollout.pb.h"
#include "model/policy/model.h"
#include "runtime/base/json.h"
#include "text/tool_calls.h"

// Turns rows, tools' results and sampled tokens into the messages of a Chat.
namespace cohort {

absl::StatusOr<Json> MessagesOf(const v1::Prompt& row);

// Text, unless it has an image.
Json ContentOf(const v1::PlayResponse::Result& result);

// With no separator.
void AppendContent(const Json& content, Json& message);

// The text up to the first of `stop_strings`.
std::string BeforeStop(std::string text, std::span<const std::string> stop_strings);

struct ReadAnswer {
  Json message;
  std::string text;    // All of the turn, without control tokens.
  bool ended = false;  // With an end token.
};

// A malformed call is plain content. The message ends before the first of `stop_strings`.
ReadAnswer ReadTurn(const Model& model, CallSyntax syntax, const v1::Prompt& input,
                    const v1::Sample& drawn, const Json& tools,
                    std::span<const std::string> stop_strings);

}  // namespace cohort
