// Usage: config_probe FOLDER. Prints what Cohort makes of the folder's config.json, as JSON.

#include <cstdio>

#include "model/config/lora_config.h"
#include "runtime/base/json.h"

int main(int, char** argv) {
  using cohort::Json;
  const auto config = cohort::LoadModelConfig(argv[1]);
  if (!config.ok()) {
    std::puts(cohort::DumpJson({{"error", config.status().ToString()}}).c_str());
    return 0;
  }
  Json model = {{"embedding", {config->vocab_size, config->hidden_size}},
                {"tied", config->tied_embeddings},
                {"qkv_bias", config->qkv_bias},
                {"qk_norm", config->qk_norm},
                {"epsilon", config->norm_epsilon},
                {"attention_scale", config->attention_scale},
                {"caps", {config->attention_softcap, config->logit_softcap}},
                {"end_ids", config->end_token_ids}};
  for (const cohort::LinearSite& site : cohort::LinearSites(*config)) {
    for (const auto& module : site.modules)
      model["shapes"][module.name] = {module.outputs, site.inputs};
  }
  for (const cohort::LayerConfig& layer : config->layers) {
    model["windows"].push_back(layer.window);
    model["frequencies"].push_back(config->ropes[layer.rope].frequencies);
    model["amplitudes"].push_back(config->ropes[layer.rope].amplitude);
  }
  std::puts(cohort::DumpJson(model).c_str());
}
