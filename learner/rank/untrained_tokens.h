#pragma once

#include "cohort/v1/prompt.pb.h"
#include "model/policy/model.h"

namespace cohort {

// A base model's output rows are all but equal for the tokens that it never saw. No adapter can
// tell those apart, so an answer that should have one gets any of them. This names the first of
// the answers' marks that is such a token. A shard compares only its own rows.
absl::Status CheckLearnable(const Model& model, const v1::RowSizes& sizes);

}  // namespace cohort
