#include "model/config/lora_config.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "model/config/fields.h"
#include "runtime/base/files.h"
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

void AddOnce(const std::string& name, std::vector<std::string>& names) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

Json PeftTargets(const LoraConfig& lora, const ModelConfig& model) {
  const bool has_experts = model.mixture.experts > 0;
  std::vector<std::string> names, patterns;
  for (const LinearSite& site : AdaptableSites(model)) {
    std::string parent = absl::StrReplaceAll(ModuleName(model, site, {}), {{".", "\\."}});
    RE2::GlobalReplace(&parent, R"(\.\d+)", R"(.\\d+)");
    for (const LinearSite::Module& module : site.modules) {
      if (!lora.Targets(site, module)) continue;
      // PEFT would take a bare name, or a pattern, to mean the experts too.
      AddOnce(has_experts ? ModuleName(model, site, module) : module.name, names);
      AddOnce(parent + absl::StrReplaceAll(module.name, {{".", "\\."}}), patterns);
    }
  }
  // A bare name could also match layers of a tower.
  return has_experts || model.module_prefix == "model." ? Json(names)
                                                        : Json(absl::StrJoin(patterns, "|"));
}

}  // namespace

double LoraConfig::Scale() const { return alpha / (rank_stabilised ? std::sqrt(rank) : rank); }

bool LoraConfig::Targets(const LinearSite& site, const LinearSite::Module& module) const {
  return targets.empty() ? site.group.empty()
                         : std::ranges::count(targets, site.Target(module)) > 0;
}

bool LoraConfig::TargetsTower() const {
  return std::ranges::any_of(targets,
                             [](const auto& name) { return absl::StrContains(name, '.'); });
}

int LoraConfig::Ranks(const LinearSite& site) const {
  int ranks = 0;
  for (const LinearSite::Module& module : site.modules) ranks += Targets(site, module) ? rank : 0;
  return ranks;
}

int64_t LoraConfig::Values(const LinearSite& site) const {
  int64_t values = 0;
  for (const LinearSite::Module& module : site.modules) {
    if (Targets(site, module)) values += int64_t{rank} * (site.inputs + module.outputs);
  }
  return values;
}

absl::StatusOr<std::vector<std::string>> ResolveTargets(const std::vector<std::string>& given,
                                                        const ModelConfig& model) {
  const auto is_given = [&](const std::string& name) {
    return std::ranges::count(given, name) > 0;
  };
  std::vector<std::string> known = {"all-linear"}, chosen;
  for (const LinearSite& site : AdaptableSites(model)) {
    if (!site.group.empty()) AddOnce(site.group, known);
    const bool whole =
        given.empty() ? site.group.empty() : is_given("all-linear") || is_given(site.group);
    for (const LinearSite::Module& module : site.modules) {
      AddOnce(site.Target(module), known);
      if (whole || is_given(site.Target(module))) AddOnce(site.Target(module), chosen);
    }
  }
  for (const std::string& name : given) {
    if (std::ranges::count(known, name) > 0) continue;
    return InputError("lora.target_modules has ", DumpJson(name), ", but this model takes only ",
                      absl::StrJoin(known, ", "),
                      model.mixture.experts > 0 ? ". Its routed experts stay frozen." : ".");
  }
  return chosen;
}

absl::StatusOr<LoraConfig> ReadPeftConfig(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "adapter_config.json";
  if (const auto inner = folder / "adapter"; !IsFile(path) && IsFile(inner / path.filename()))
    return InputError(folder.string(), " is a run's output folder. Give its adapter, ",
                      inner.string());
  ASSIGN_OR_RETURN(Json json, ReadJsonFile(path));
  try {
    return ParsePeftConfig(Fields(std::move(json)));
  } catch (const ConfigError& error) {
    return InputError(path.string(), ": ", error.what());
  }
}

std::string PeftConfigJson(const LoraConfig& lora, const ModelConfig& model,
                           const std::string& base_model) {
  const bool whole = lora.alpha == std::floor(lora.alpha);
  const Json config = {{"peft_type", "LORA"},
                       {"task_type", "CAUSAL_LM"},
                       {"base_model_name_or_path", base_model},
                       {"r", lora.rank},
                       {"lora_alpha", whole ? Json(std::llround(lora.alpha)) : Json(lora.alpha)},
                       {"lora_dropout", lora.dropout},
                       {"use_rslora", lora.rank_stabilised},
                       {"target_modules", PeftTargets(lora, model)},
                       {"bias", "none"},
                       {"inference_mode", true}};
  return DumpJson(config, 2) + "\n";
}

}  // namespace cohort
