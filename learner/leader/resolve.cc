#include "learner/leader/resolve.h"

#include <algorithm>

#include "job/lora_options.h"
#include "learner/leader/teacher.h"
#include "learner/output/adapter_record.h"
#include "model/hub/hub.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"
#include "text/chat_template.h"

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

template <typename Earlier>
void AdoptInputs(const Earlier& from, v1::JobSpec& spec) {
  if (from.load_in_4bit() && !spec.has_load_in_4bit()) spec.set_load_in_4bit(true);
  if (from.has_min_pixels() && !spec.has_min_pixels()) spec.set_min_pixels(from.min_pixels());
  if (from.has_max_pixels() && !spec.has_max_pixels()) spec.set_max_pixels(from.max_pixels());
}

// The job goes on with its adapter's shape, quantisation, pixel limits and chat template.
absl::Status ResolveInitFrom(ResolvedJob& job, const v1::JobSpec* before) {
  v1::JobSpec& spec = job.spec;
  // A checkpoint holds all that it needs of that adapter, whose folder may be gone.
  if (before != nullptr && before->lora().has_init_from()) {
    AdoptInputs(*before, spec);
    if (before->has_chat_template_text() && !spec.has_chat_template_text())
      spec.set_chat_template_text(before->chat_template_text());
    return AdoptSettings(before->lora(), *spec.mutable_lora());
  }
  const absl::StatusOr<LoraConfig> stored = InspectPeftAdapter(spec.lora().init_from(), job.config);
  RETURN_IF_ERROR(WithContext(stored.status(), "lora.init_from"));
  RETURN_IF_ERROR(AdoptSettings(ToLoraSpec(*stored), *spec.mutable_lora()));
  ASSIGN_OR_RETURN(const auto record, ReadAdapterRecord(spec.lora().init_from()));
  if (!record) return absl::OkStatus();
  AdoptInputs(*record, spec);
  if (record->has_chat_template() && !spec.has_chat_template_text())
    spec.set_chat_template_text(record->chat_template());
  if (record->has_model_fingerprint()) job.init_from_fingerprint = record->model_fingerprint();
  return absl::OkStatus();
}

}  // namespace

v1::StartLearning ResolvedJob::StartCommand() const {
  v1::StartLearning start;
  *start.mutable_spec() = spec;
  if (teacher.adapter) *start.mutable_teacher_lora() = ToLoraSpec(*teacher.adapter);
  return start;
}

absl::StatusOr<ResolvedJob> ResolveJob(v1::JobSpec spec, const v1::JobSpec* before, bool gpu,
                                       const std::function<bool()>& cancelled) {
  if (spec.dtype() == "auto") spec.set_dtype(gpu ? "bfloat16" : "float32");
  if (spec.has_chat_template()) {
    const absl::StatusOr<std::string> text = ChatTemplate::ReadSource(spec.chat_template());
    RETURN_IF_ERROR(WithContext(text.status(), "chat_template"));
    spec.set_chat_template_text(*text);
  }
  ResolvedJob job = {.spec = std::move(spec)};
  ASSIGN_OR_RETURN(job.model_folder, PinModel(job.spec, before, cancelled));
  ASSIGN_OR_RETURN(job.config, LoadModelConfig(job.model_folder));
  if (job.spec.lora().has_init_from()) RETURN_IF_ERROR(ResolveInitFrom(job, before));
  RETURN_IF_ERROR(ResolveTeacher(job, before, cancelled));
  return job;
}

}  // namespace cohort
