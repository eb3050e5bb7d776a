#pragma once

#include "cli/bench/workloads.h"
#include "model/policy/model.h"
#include "runtime/base/json.h"
#include "tests/support/testing.h"

namespace cohort {

inline std::shared_ptr<const Model> TinyModel(const char* workload = "small") {
  const Scratch scratch;
  EXPECT_OK(WriteWorkload(workload, /*steps=*/1, scratch.path()));
  Json config = ReadJsonFile(scratch.path() / "model/config.json").value();
  config.update({{"hidden_size", 64},
                 {"intermediate_size", 96},
                 {"num_hidden_layers", 2},
                 {"num_attention_heads", 2},
                 {"num_key_value_heads", 1},
                 {"vocab_size", 4096},
                 {"full_attention_interval", 2},
                 {"linear_num_key_heads", 1},
                 {"linear_num_value_heads", 2},
                 {"num_experts", 16},
                 {"moe_intermediate_size", 8}});
  scratch.Write("model/config.json", DumpJson(config));
  return Model::Load({.folder = scratch.path() / "model", .random_weights = true}).value();
}

}  // namespace cohort
