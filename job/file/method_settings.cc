#include "job/file/method_settings.h"

#include "job/methods.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::Status CheckTeacher(const v1::JobSpec& job) {
  const v1::TeacherSpec& teacher = job.teacher();
  if (teacher.has_model_revision() && !teacher.has_model()) {
    return InputError("teacher.model_revision needs teacher.model.");
  }
  const bool is_start = !teacher.has_model() && teacher.adapter() == job.lora().init_from();
  if (!MethodOf(job).needs_teacher || (job.has_teacher() && (!is_start || job.rewards_size() > 0)))
    return absl::OkStatus();
  return InputError(
      "method is ", job.method(), ", which needs a teacher that differs from the ",
      "starting policy. Write teacher: {adapter: FOLDER}, or teacher: {model: NAME}.");
}

}  // namespace

void FillMethodDefaults(v1::JobSpec& job) {
  const Method& method = MethodOf(job);
  if (!job.has_learning_rate()) job.set_learning_rate(method.learning_rate);
  if (job.has_teacher() && !job.teacher().has_coefficient())
    job.mutable_teacher()->set_coefficient(1);
  if (method.samples) return;
  job.set_max_staleness(0);  // Only an evaluation samples, and training waits for it.
}

absl::Status CheckMethod(const v1::JobSpec& job) {
  const Method& method = MethodOf(job);
  if (method.needs_rewards && job.rewards().empty()) {
    return InputError("the job has no rewards. Add one, such as {builtin: exact_match}, or set ",
                      "method: ", job.has_teacher() ? "distill." : "sft to train on answers.");
  }
  if (job.num_generations() < method.least_generations) {
    return InputError("num_generations is 1 but must be at least 2. GRPO learns by comparing the ",
                      "completions of one prompt, so with one every advantage is 0.");
  }
  RETURN_IF_ERROR(CheckTeacher(job));
  const std::pair<const char*, bool> unused[] = {
      {"teacher", !method.samples && job.has_teacher()},
      {"beta", !method.samples && job.beta() > 0},
      {"num_iterations", !method.samples && job.num_iterations() > 1},
      {"dynamic_sampling", job.dynamic_sampling() && (!method.samples || job.rewards().empty())},
      {"assistant_only_loss", method.samples && job.has_assistant_only_loss()}};
  for (const auto& [name, is_set] : unused) {
    if (is_set) return InputError(name, " does nothing in this ", method.name, " job. Remove it.");
  }
  if (BestMetric(job) == "loss" ? !HasHeldOutLoss(job) : job.rewards().empty()) {
    return InputError("metric_for_best_model is ", BestMetric(job), ", but this ", method.name,
                      " job has no held-out ", BestMetric(job), ".");
  }
  return absl::OkStatus();
}

}  // namespace cohort
