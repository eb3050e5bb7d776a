#include "model/lora/peft.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "absl/strings/strip.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

std::string PresentName(const std::string& stored, const ModuleSpellings& spellings) {
  absl::string_view name = stored;
  if (!absl::ConsumePrefix(&name, kPeftPrefix)) return stored;
  for (const auto& [earlier, present] : spellings) {
    if (absl::ConsumePrefix(&name, earlier)) return absl::StrCat(kPeftPrefix, present, name);
  }
  return stored;
}

// The file's name for each tensor, by its present one.
absl::StatusOr<std::map<std::string, std::string>> StoredNames(const SafetensorsFile& file,
                                                               const ModuleSpellings& spellings) {
  std::map<std::string, std::string> names;
  for (const auto& [stored, entry] : file.header()) {
    if (names.emplace(PresentName(stored, spellings), stored).second) continue;
    return InputError(file.path().string(), " holds the tensor ", stored, " under two names");
  }
  return names;
}

}  // namespace

std::map<std::string, at::Tensor> NamedFactors(const AdapterLayout& layout, const at::Tensor& flat,
                                               const std::string& prefix) {
  std::map<std::string, at::Tensor> named;
  for (const AdapterLayout::Module& module : layout.modules()) {
    named.emplace(prefix + module.name + ".lora_A.weight", layout.A(flat, module));
    named.emplace(prefix + module.name + ".lora_B.weight", layout.B(flat, module));
  }
  return named;
}

absl::StatusOr<at::Tensor> ReadFactors(const AdapterLayout& layout, const SafetensorsFile& file,
                                       const std::string& prefix) {
  at::Tensor flat = at::empty({layout.size()}, at::kFloat);
  for (const auto& [name, view] : NamedFactors(layout, flat, prefix)) {
    ASSIGN_OR_RETURN(const at::Tensor stored, file.Read(name, view.sizes()));
    view.copy_(stored);
  }
  return flat;
}

absl::StatusOr<LoraConfig> InspectPeftAdapter(const fs::path& folder, const ModelConfig& model) {
  ASSIGN_OR_RETURN(LoraConfig config, ReadPeftConfig(folder));
  ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(folder / kPeftWeightsFile));
  ASSIGN_OR_RETURN(const auto names, StoredNames(file, EarlierSpellings(model)));
  for (const LinearSite& site : AdaptableSites(model)) {
    for (const LinearSite::Module& module : site.modules) {
      const std::string name = kPeftPrefix + ModuleName(model, site, module) + ".lora_A.weight";
      if (names.contains(name)) config.targets.push_back(site.Target(module));
    }
  }
  ASSIGN_OR_RETURN(config.targets, ResolveTargets(config.targets, model));
  return config;
}

absl::StatusOr<at::Tensor> ReadPeftAdapter(const fs::path& folder, const AdapterLayout& layout) {
  ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(folder / kPeftWeightsFile));
  ASSIGN_OR_RETURN(const auto names, StoredNames(file, layout.spellings()));
  at::Tensor flat = at::empty({layout.size()}, at::kFloat);
  const auto known = NamedFactors(layout, flat, kPeftPrefix);
  for (const auto& [name, stored] : names) {
    if (known.contains(name)) continue;
    return InputError(file.path().string(), ": the tensor ", stored,
                      " matches no linear layer that Cohort adapts in this model");
  }
  for (const auto& [name, view] : known) {
    ASSIGN_OR_RETURN(const at::Tensor values,
                     file.Read(names.contains(name) ? names.at(name) : name, view.sizes()));
    view.copy_(values);
  }
  if (!flat.isfinite().all().item<bool>()) {
    return InputError(file.path().string(), " holds a NaN or an infinity");
  }
  return flat;
}

absl::Status WritePeftAdapter(const fs::path& folder, const AdapterLayout& layout,
                              const at::Tensor& flat, const ModelConfig& model,
                              const std::string& base_model) {
  RETURN_IF_ERROR(CreateFolders(folder));
  RETURN_IF_ERROR(
      WriteSafetensors(folder / kPeftWeightsFile, NamedFactors(layout, flat.cpu(), kPeftPrefix)));
  return WriteFileAtomically(folder / "adapter_config.json",
                             PeftConfigJson(layout.config(), model, base_model));
}

}  // namespace cohort
