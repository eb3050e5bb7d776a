#include "learner/leader/resolve.h"

#include <algorithm>

#include "data/job_rows.h"
#include "job/choice_settings.h"
#include "job/identity/base_model.h"
#include "job/lora_options.h"
#include "job/methods.h"
#include "kernels/cpu/instructions.h"
#include "learner/leader/teacher.h"
#include "learner/output/adapter_record.h"
#include "model/config/sharding.h"
#include "model/hub/hub.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/rpc/transport.h"
#include "text/chat_template.h"

namespace cohort {
namespace {

absl::Status Differs(const char* setting, const v1::LoraSpec& lora) {
  return InputError("lora.", setting, " differs from that of the adapter in ", lora.init_from(),
                    ". Remove it, and the adapter's applies.");
}

absl::Status InitFromOtherBase(const v1::JobSpec& spec, absl::string_view what) {
  return InputError("the adapter in lora.init_from was trained on another model than ",
                    spec.model(), ", which differs in its ", what,
                    ". Give its base as model, or set lora.allow_other_base: true.");
}

// Names each module. An earlier adapter that covers the decoder settles whether all-linear has the
// tower too.
absl::Status NameModules(const ModelConfig& model, const v1::LoraSpec* earlier,
                         v1::LoraSpec& lora) {
  ASSIGN_OR_RETURN(auto names, ResolveTargets(ToLoraConfig(lora).targets, model));
  if (earlier != nullptr && std::ranges::count(lora.target_modules(), "all-linear") > 0) {
    const std::vector<std::string> had = ToLoraConfig(*earlier).targets;
    if (had == *ResolveTargets({}, model)) names = had;
  }
  lora.mutable_target_modules()->Assign(names.begin(), names.end());
  return absl::OkStatus();
}

absl::Status AdoptSettings(const v1::LoraSpec& stored, const ModelConfig& model,
                           v1::LoraSpec& lora) {
  if (!lora.target_modules().empty()) {
    RETURN_IF_ERROR(NameModules(model, &stored, lora));
    if (!std::ranges::equal(lora.target_modules(), stored.target_modules()))
      return Differs("target_modules", lora);
  }
  const char* const conflict =
      lora.has_r() && lora.r() != stored.r()                              ? "r"
      : lora.has_lora_alpha() && lora.lora_alpha() != stored.lora_alpha() ? "lora_alpha"
      : lora.has_use_rslora() && lora.use_rslora() != stored.use_rslora() ? "use_rslora"
                                                                          : nullptr;
  if (conflict != nullptr) return Differs(conflict, lora);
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
    return AdoptSettings(before->lora(), job.config, *spec.mutable_lora());
  }
  const absl::StatusOr<LoraConfig> stored = InspectPeftAdapter(spec.lora().init_from(), job.config);
  RETURN_IF_ERROR(WithContext(stored.status(), "lora.init_from"));
  RETURN_IF_ERROR(AdoptSettings(ToLoraSpec(*stored), job.config, *spec.mutable_lora()));
  ASSIGN_OR_RETURN(const auto record, ReadAdapterRecord(spec.lora().init_from()));
  if (!record) return absl::OkStatus();
  AdoptInputs(*record, spec);
  if (record->has_chat_template() && !spec.has_chat_template_text())
    spec.set_chat_template_text(record->chat_template());
  if (spec.lora().allow_other_base() || spec.benchmark().random_weights()) return absl::OkStatus();
  if (record->has_model_fingerprint()) job.init_from_fingerprint = record->model_fingerprint();
  ASSIGN_OR_RETURN(const std::string change, BaseTextChange(*record, job.model_folder));
  return change.empty() ? absl::OkStatus() : InitFromOtherBase(spec, change);
}

// A group reaches the leader in one message.
absl::Status CheckRoutingFits(const ResolvedJob& job) {
  const v1::JobSpec& spec = job.spec;
  const int64_t tokens =
      std::max(int64_t{spec.num_generations()} * spec.max_completion_length(),
               int64_t{spec.eval().num_generations()} * spec.eval().max_completion_length());
  const int64_t most = kMaxMessageBytes / 4 * 3 / std::max(job.config.RoutingBytes(), 1);
  if (!ReplaysRouting(spec) || job.config.mixture.experts == 0 || tokens <= most)
    return absl::OkStatus();
  return InputError(
      "a group may have ", WithCommas(tokens), " tokens, but routing can be replayed for ",
      WithCommas(most),
      ". Lower num_generations or max_completion_length, or set routing_replay: false.");
}

}  // namespace

absl::Status ResolvedJob::CheckInitFromsBase(uint64_t loaded_fingerprint) const {
  if (init_from_fingerprint.value_or(loaded_fingerprint) == loaded_fingerprint)
    return absl::OkStatus();
  return InitFromOtherBase(spec, "weights or config");
}

v1::StartLearning ResolvedJob::StartCommand() const {
  v1::StartLearning start;
  *start.mutable_spec() = spec;
  if (teacher.adapter) *start.mutable_teacher_lora() = ToLoraSpec(*teacher.adapter);
  return start;
}

absl::StatusOr<ResolvedJob> ResolveJob(v1::JobSpec spec, const v1::JobSpec* before, bool gpu,
                                       const std::function<bool()>& cancelled) {
  // On a CPU, a run keeps its type whatever instructions this one has.
  if (!gpu && before != nullptr && Chosen<Dtype>(kDtypes, spec.dtype()) == Dtype::kAuto)
    spec.set_dtype(before->dtype());
  ResolveDtype(spec, gpu || kernels::cpu::GetInstructions().bfloat16);
  if (spec.has_chat_template()) {
    const absl::StatusOr<std::string> text = ChatTemplate::ReadSource(spec.chat_template());
    RETURN_IF_ERROR(WithContext(text.status(), "chat_template"));
    spec.set_chat_template_text(*text);
  }
  ResolvedJob job = {.spec = std::move(spec)};
  ASSIGN_OR_RETURN(job.model_folder, PinModel(job.spec, before, cancelled));
  ASSIGN_OR_RETURN(job.config, LoadModelConfig(job.model_folder));
  RETURN_IF_ERROR(
      job.spec.lora().has_init_from()
          ? ResolveInitFrom(job, before)
          : NameModules(job.config, before ? &before->lora() : nullptr, *job.spec.mutable_lora()));
  RETURN_IF_ERROR(CheckRoutingFits(job));
  RETURN_IF_ERROR(ResolveTeacher(job, before, cancelled));
  RETURN_IF_ERROR(CheckSplits(job.config, ShardsOf(job.spec)));
  if (job.teacher.model)
    RETURN_IF_ERROR(WithContext(CheckSplits(*job.teacher.model, ShardsOf(job.spec)), "teacher"));
  RETURN_IF_ERROR(PinDatasets(job.spec, before, cancelled));
  return job;
}

}  // namespace cohort
