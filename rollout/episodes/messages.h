#pragma once

#include "cohort/v1/environment.pb.h"
#include "cohort/v1/rollout.pb.h"
#include "runtime/base/json.h"

// Turns rows and tools' results into the messages of a Chat.
namespace cohort {

absl::StatusOr<Json> MessagesOf(const v1::Prompt& row);

// Text, unless it has an image.
Json ContentOf(const v1::PlayResponse::Result& result);

// With no separator.
void AppendContent(const Json& content, Json& message);

}  // namespace cohort
