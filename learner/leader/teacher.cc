#include "learner/leader/teacher.h"

#include "job/identity/base_model.h"
#include "learner/output/adapter_record.h"
#include "model/config/vision_family.h"
#include "model/hub/hub.h"
#include "model/lora/peft.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

bool SeeImagesAlike(const ModelConfig& a, const ModelConfig& b) {
  // Gemma 3's sizes without a tower have the same tokens as those with one.
  if (!a.vision) return !b.vision || b.vision->is_gemma();
  if (!b.vision) return false;
  constexpr ImageSize kAny = {896, 896};
  return a.vision->ids().image == b.vision->ids().image &&
         a.vision->Tokens(kAny) == b.vision->Tokens(kAny);
}

absl::Status CheckSameTokens(const ResolvedJob& job, const fs::path& folder,
                             const ModelConfig& teacher) {
  const std::string& name = job.spec.teacher().model();
  ASSIGN_OR_RETURN(const auto own, Tokenizer::Load(job.model_folder));
  ASSIGN_OR_RETURN(const auto teachers, Tokenizer::Load(folder));
  if (!own->SameAs(*teachers) ||
      teacher.vocab_size < std::min(own->size(), job.config.vocab_size)) {
    return InputError(name, " has another tokenizer than ", job.spec.model(),
                      ", so it cannot score that model's tokens. Choose a teacher of the same ",
                      "family, or train on the teacher's answers with method: sft.");
  }
  if (SeeImagesAlike(job.config, teacher)) return absl::OkStatus();
  return InputError(name, " does not turn images into the same tokens as ", job.spec.model(),
                    ". Choose a teacher of the same family.");
}

absl::Status OtherBase(const v1::JobSpec& spec, absl::string_view what) {
  return InputError("teacher.adapter was trained on another model than ",
                    spec.teacher().has_model() ? spec.teacher().model() : spec.model(),
                    ", which differs in its ", what, ". Give its base as teacher.model.");
}

}  // namespace

absl::Status ResolveTeacher(ResolvedJob& job, const v1::JobSpec* before,
                            const std::function<bool()>& cancelled) {
  if (!job.spec.has_teacher()) return absl::OkStatus();
  v1::TeacherSpec& teacher = *job.spec.mutable_teacher();
  fs::path folder = job.model_folder;
  if (teacher.has_model()) {
    const v1::TeacherSpec* const earlier = before == nullptr ? nullptr : &before->teacher();
    const absl::StatusOr<fs::path> found = PinModel(teacher, earlier, cancelled);
    RETURN_IF_ERROR(WithContext(found.status(), "teacher.model"));
    folder = *found;
  }
  if (std::error_code ignored; fs::equivalent(folder, job.model_folder, ignored)) {
    teacher.clear_model();
    teacher.clear_model_revision();
  } else {
    ASSIGN_OR_RETURN(job.teacher.model, LoadModelConfig(folder));
    RETURN_IF_ERROR(WithContext(CheckSameTokens(job, folder, *job.teacher.model), "teacher.model"));
  }
  if (!teacher.has_adapter()) return absl::OkStatus();

  const absl::StatusOr<LoraConfig> lora =
      InspectPeftAdapter(teacher.adapter(), job.teacher.model.value_or(job.config));
  RETURN_IF_ERROR(WithContext(lora.status(), "teacher.adapter"));
  job.teacher.adapter = *lora;
  ASSIGN_OR_RETURN(const auto record, ReadAdapterRecord(teacher.adapter()));
  if (record && record->has_model_fingerprint())
    job.teacher_base_fingerprint = record->model_fingerprint();
  if (!record || !record->has_model_text()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const v1::ModelText text, ReadModelText(folder));
  return text.tokenizer() == record->model_text().tokenizer() ? absl::OkStatus()
                                                              : OtherBase(job.spec, "tokenizer");
}

absl::Status CheckTeacherReads(const ResolvedJob& job, const v1::RowSizes& rows) {
  const int context = job.teacher.model ? job.teacher.model->max_positions : 0;
  const int longest = rows.longest_prompt() + job.spec.max_completion_length();
  if (context == 0 || longest <= context) return absl::OkStatus();
  return InputError("a prompt and its completion may have ", WithCommas(longest),
                    " tokens, over the teacher's context of ", WithCommas(context),
                    ". Lower max_completion_length or max_prompt_length.");
}

absl::Status CheckTeachersBase(const ResolvedJob& job, uint64_t loaded_fingerprint) {
  if (job.teacher_base_fingerprint.value_or(loaded_fingerprint) == loaded_fingerprint)
    return absl::OkStatus();
  return OtherBase(job.spec, "weights or config");
}

}  // namespace cohort
