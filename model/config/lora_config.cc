#include "model/config/lora_config.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "model/config/fields.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

LoraConfig ParsePeftConfig(const Fields& fields) {
  if (const auto type = fields.Get<std::string>("peft_type"); type != "LORA") {
    throw ConfigError("the adapter's type is ", type, ", but only LORA is supported");
  }
  for (const char* feature :
       {"use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save",
        "layer_replication", "trainable_token_indices", "target_parameters",
        "alora_invocation_tokens", "arrow_config", "use_bdlora", "velora_config",
        "monteclora_config", "kasa_config", "fan_in_fan_out"}) {
    const Json value = fields.Get<Json>(feature, nullptr);
    if (!value.empty() && value != false) throw ConfigError(feature, " is not supported");
  }
  // PEFT takes the other kinds' starting factors out of the base weights again as it loads them.
  if (const Json start = fields.Get<Json>("init_lora_weights", true);
      !start.is_boolean() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    throw ConfigError("init_lora_weights is ", DumpJson(start),
                      ", whose adapter belongs to altered base weights. ",
                      "Convert it with save_pretrained's path_initial_model_for_weight_conversion");
  }
  return {.rank = fields.Size("r", /*most=*/4096),
          .alpha = fields.Get<double>("lora_alpha"),
          .rank_stabilised = fields.Get("use_rslora", false)};
}

}  // namespace

double LoraConfig::Scale() const { return alpha / (rank_stabilised ? std::sqrt(rank) : rank); }

bool LoraConfig::Targets(const std::string& name) const {
  return targets.empty() || std::ranges::find(targets, name) != targets.end();
}

int LoraConfig::Ranks(const LinearSite& site) const {
  int ranks = 0;
  for (const LinearSite::Module& module : site.modules) ranks += Targets(module.name) ? rank : 0;
  return ranks;
}

int64_t LoraConfig::Values(const LinearSite& site) const {
  int64_t values = 0;
  for (const LinearSite::Module& module : site.modules) {
    if (Targets(module.name)) values += int64_t{rank} * (site.inputs + module.outputs);
  }
  return values;
}

absl::StatusOr<LoraConfig> ReadPeftConfig(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "adapter_config.json";
  ASSIGN_OR_RETURN(Json json, ReadJsonFile(path));
  try {
    return ParsePeftConfig(Fields(std::move(json)));
  } catch (const ConfigError& error) {
    return InputError(path.string(), ": ", error.what());
  }
}

std::string PeftConfigJson(const LoraConfig& lora, const ModelConfig& model,
                           const std::string& base_model) {
  std::vector<std::string> names = ModuleNames(model);
  std::erase_if(names, [&](const std::string& name) { return !lora.Targets(name); });
  Json targets = names;
  if (model.module_prefix != "model.") {
    // A bare name would also match layers of the vision tower.
    targets = absl::StrCat(absl::StrReplaceAll(model.module_prefix, {{".", "\\."}}),
                           "layers\\.\\d+\\.\\w+\\.(", absl::StrJoin(names, "|"), ")");
  }
  const bool whole = lora.alpha == std::floor(lora.alpha);
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", base_model},
                       {"r", lora.rank},
                       {"lora_alpha", whole ? Json(std::llround(lora.alpha)) : Json(lora.alpha)},
                       {"lora_dropout", lora.dropout},
                       {"use_rslora", lora.rank_stabilised},
                       {"target_modules", targets},
                       {"bias", "none"},
                       {"inference_mode", true}};
  return DumpJson(config, 2) + "\n";
}

}  // namespace cohort
