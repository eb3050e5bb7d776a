#include "learner/leader/resolve.h"

#include <algorithm>

#include "learner/output/adapter_record.h"
#include "model/hub/hub.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::Status AdoptSettings(const v1::LoraSpec& stored, v1::LoraSpec& lora) {
  const char* const conflict =
      lora.has_r() && lora.r() != stored.r()                              ? "r"
      : lora.has_lora_alpha() && lora.lora_alpha() != stored.lora_alpha() ? "lora_alpha"
      : lora.has_use_rslora() && lora.use_rslora() != stored.use_rslora() ? "use_rslora"
      : !lora.target_modules().empty() &&
              !std::ranges::equal(lora.target_modules(), stored.target_modules())
          ? "target_modules"
          : nullptr;
  if (conflict != nullptr) {
    return InputError("lora.", conflict, " differs from that of the adapter in ", lora.init_from(),
                      ". Remove it, and the adapter's applies.");
  }
  lora.set_r(stored.r());
  lora.set_lora_alpha(stored.lora_alpha());
  lora.set_use_rslora(stored.use_rslora());
  *lora.mutable_target_modules() = stored.target_modules();
  return absl::OkStatus();
}

absl::StatusOr<v1::LoraSpec> StoredSettings(const fs::path& folder, const ModelConfig& model) {
  ASSIGN_OR_RETURN(const LoraConfig config, InspectPeftAdapter(folder, model));
  v1::LoraSpec stored;
  stored.set_r(config.rank);
  stored.set_lora_alpha(config.alpha);
  stored.set_use_rslora(config.rank_stabilised);
  stored.mutable_target_modules()->Add(config.targets.begin(), config.targets.end());
  return stored;
}

template <typename Limits>
void AdoptPixelLimits(const Limits& from, v1::JobSpec& spec) {
  if (from.has_min_pixels() && !spec.has_min_pixels()) spec.set_min_pixels(from.min_pixels());
  if (from.has_max_pixels() && !spec.has_max_pixels()) spec.set_max_pixels(from.max_pixels());
}

}  // namespace

absl::StatusOr<ResolvedJob> ResolveJob(v1::JobSpec spec, const v1::JobSpec* before, bool gpu,
                                       const std::function<bool()>& cancelled) {
  if (before != nullptr && before->model() == spec.model() && before->has_model_revision() &&
      !spec.has_model_revision()) {
    spec.set_model_revision(before->model_revision());
  }
  ASSIGN_OR_RETURN(const ModelFolder folder,
                   FindModel(spec.model(), {spec.model_revision(), /*weights=*/false, cancelled}));
  if (!folder.commit.empty()) spec.set_model_revision(folder.commit);
  ASSIGN_OR_RETURN(ModelConfig config, LoadModelConfig(folder.path));
  if (spec.dtype() == "auto") spec.set_dtype(gpu ? "bfloat16" : "float32");
  std::optional<uint64_t> fingerprint;
  if (spec.lora().has_init_from()) {
    // A checkpoint holds all that it needs of that adapter, whose folder may be gone.
    const bool known = before != nullptr && before->lora().has_init_from();
    ASSIGN_OR_RETURN(const v1::LoraSpec stored,
                     known ? before->lora() : StoredSettings(spec.lora().init_from(), config));
    RETURN_IF_ERROR(AdoptSettings(stored, *spec.mutable_lora()));
    std::optional<v1::AdapterRecord> record;
    if (!known) {
      ASSIGN_OR_RETURN(record, ReadAdapterRecord(spec.lora().init_from()));
    }
    if (known) AdoptPixelLimits(*before, spec);
    if (record) AdoptPixelLimits(*record, spec);
    if (record && record->has_model_fingerprint()) fingerprint = record->model_fingerprint();
  }
  return ResolvedJob{std::move(spec), folder.path, std::move(config), fingerprint};
}

}  // namespace cohort
