#include "learner/leader/run_setup.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "data/readers/named_images.h"
#include "data/row_rules.h"
#include "job/identity/base_model.h"
#include "learner/batch/schedule.h"
#include "learner/leader/earlier_releases.h"
#include "learner/output/adapter_record.h"
#include "learner/output/identity.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

template <typename... Parts>
absl::Status CannotResume(const v1::JobSpec& spec, const Parts&... reason) {
  return InputError("cannot resume the run in ", spec.output_dir(), ": ", reason...);
}

absl::Status AddChecksums(const PromptSource& source,
                          google::protobuf::RepeatedPtrField<v1::DataFile>& files) {
  ASSIGN_OR_RETURN(const auto checksums, source.dataset().Checksums());
  for (const auto& [path, checksum] : checksums) {
    v1::DataFile& file = *files.Add();
    file.set_name(ToValidUtf8(path.filename().native()));
    file.set_checksum(checksum);
  }
  return absl::OkStatus();
}

// Opens the rows, and describes all inputs but the rewards and the weights in `run.state`.
absl::Status OpenInputs(RunSetup& run, const JobControl& control) {
  const PathPolicy& policy = control.paths;
  const v1::JobSpec& spec = run.job.spec;
  v1::RunInputs inputs;
  inputs.set_row_rules(kRowRules);
  inputs.set_start_time(run.state.has_inputs() ? run.state.inputs().start_time()
                                               : std::time(nullptr));
  const auto open = [&](PromptSource::Split split) {
    return PromptSource::Open(spec, split, run.job.model_folder, policy, inputs.start_time());
  };
  ASSIGN_OR_RETURN(run.rows, open(PromptSource::Split::kTrain));
  RETURN_IF_ERROR(AddChecksums(*run.rows, *inputs.mutable_rows()));
  if (spec.has_eval()) {
    ASSIGN_OR_RETURN(run.held_out_rows, open(PromptSource::Split::kEval));
    RETURN_IF_ERROR(AddChecksums(*run.held_out_rows, *inputs.mutable_held_out_rows()));
  }
  if (run.job.config.vision) {
    ASSIGN_OR_RETURN(const uint64_t images,
                     NamedImagesChecksum(run.rows->dataset(), policy, control.stop_requested));
    inputs.set_images(images);
  }
  if (run.job.config.vision && spec.has_eval()) {
    ASSIGN_OR_RETURN(const uint64_t images, NamedImagesChecksum(run.held_out_rows->dataset(),
                                                                policy, control.stop_requested));
    inputs.set_held_out_images(images);
  }
  ASSIGN_OR_RETURN(*inputs.mutable_model(), ReadModelText(run.job.model_folder));
  *run.state.mutable_inputs() = std::move(inputs);
  const int64_t shrunk = run.state.job().prompts_per_step() - spec.prompts_per_step();
  run.state.set_extra_rows(run.state.extra_rows() + run.state.step() * shrunk);
  *run.state.mutable_job() = spec;
  run.state.set_dataset_rows(run.rows->size());
  run.total_steps = TotalSteps(spec, run.rows->size(), run.state.extra_rows());
  // A larger last step may have gone past the end by more than one of the present size.
  if (run.state.extra_rows() > 0 && !spec.has_max_steps())
    run.total_steps = std::max(run.total_steps, run.state.step());
  return absl::OkStatus();
}

// A finished run needs no reward server to be up. Only its best checkpoint depends on their code.
v1::JobSpec WithPythonRewardsAlone(v1::JobSpec spec) {
  auto& rewards = *spec.mutable_rewards();
  rewards.erase(std::remove_if(rewards.begin(), rewards.end(),
                               [&](const v1::RewardSpec& reward) {
                                 return !reward.has_python() || !spec.has_eval();
                               }),
                rewards.end());
  return spec;
}

void RestartBestIfMeasureChanged(const v1::CheckpointState& before, v1::CheckpointState& now,
                                 const Reporter& reporter) {
  if (SameHeldOutMeasure(before, now)) return;
  if (now.has_best_step() && now.job().has_eval()) {
    reporter.Warn(
        "the held-out rows, their settings or the rewards have changed, so the search for the best "
        "checkpoint starts again");
  }
  ForgetBest(now);
}

}  // namespace

absl::Status JudgeChanges(const std::vector<Change>& changes, const v1::JobSpec& spec,
                          const OutputFolder& output, const Reporter& reporter) {
  std::set<std::string> allowed = output.remedies();
  allowed.insert(spec.allow_changes().begin(), spec.allow_changes().end());
  std::vector<std::string> refused;
  std::set<std::string> settings(spec.allow_changes().begin(), spec.allow_changes().end());
  for (const Change& change : changes) {
    // The optimizer's state has the adapter's shape.
    if (allowed.contains(change.setting) && change.setting != "lora") continue;
    refused.push_back(change.text);
    settings.insert(change.setting);
  }
  if (refused.empty()) {
    for (const Change& change : changes) reporter.Warn("resuming with a change: " + change.text);
    return absl::OkStatus();
  }
  return CannotResume(
      spec, absl::StrJoin(refused, "; "), ". Undo the change, or choose another output_dir.",
      settings.contains("lora") ? ""
                                : absl::StrCat(" To go on with it, add allow_changes: [",
                                               absl::StrJoin(settings, ", "), "] to the job."));
}

void ForgetBest(v1::CheckpointState& state) {
  state.clear_best_step();
  state.clear_best_reward();
  state.clear_evaluated_step();
}

absl::Status OtherModelError(const v1::JobSpec& spec, absl::string_view what) {
  return CannotResume(spec, "it began on another model than ", spec.model(),
                      ", which differs in its ", what,
                      ". Undo the change, or choose another output_dir. lora.init_from with "
                      "lora.allow_other_base carries the adapter over.");
}

bool RunSetup::EvaluationDue() const {
  const int step = state.step();
  const int every = job.spec.eval().every_steps();
  if (!job.spec.has_eval() || (state.has_evaluated_step() && state.evaluated_step() == step))
    return false;
  return step == 0 || step == total_steps || (every > 0 && step % every == 0);
}

absl::StatusOr<RunSetup> SetUpRun(ClusterJob& cluster, const v1::JobSpec& spec,
                                  const OutputFolder& output, const Reporter& reporter) {
  const std::function<bool()>& stop = reporter.control().stop_requested;
  const std::optional<v1::CheckpointState>& before = output.resumed();
  RunSetup run = {.state = before.value_or(v1::CheckpointState())};
  ASSIGN_OR_RETURN(
      run.job, ResolveJob(spec, before ? &before->job() : nullptr, cluster.ranks().on_gpu(), stop));
  if (before)
    RETURN_IF_ERROR(
        JudgeChanges(SettingChanges(before->job(), run.job.spec), spec, output, reporter));
  // Earlier releases wrote this default into their jobs, where it would now refuse `text` rows.
  if (before && run.job.spec.assistant_only_loss()) run.job.spec.clear_assistant_only_loss();
  // Prompts show the tools' schemas, so their server cannot wait until it is known to be needed.
  const bool starts_early = HasEpisodes(spec);
  if (starts_early) {
    ASSIGN_OR_RETURN(run.rewards, cluster.StartRewards(run.job.spec));
    run.job.AdoptTools(run.rewards->spec());
  }
  RETURN_IF_ERROR(OpenInputs(run, reporter.control()));
  if (before) {
    RETURN_IF_ERROR(JudgeChanges(RowChanges(*before, run.state), spec, output, reporter));
    const std::string change =
        ModelTextChange(before->inputs().model(), run.state.inputs().model());
    if (before->has_inputs() && !change.empty()) return OtherModelError(spec, change);
    if (before->step() > run.total_steps) {
      return CannotResume(spec, "it is at step ", before->step(), ", past the job's ",
                          run.total_steps, ". Make the job longer, or choose another output_dir.");
    }
    RETURN_IF_ERROR(JudgeEarlierRelease(*before, run, output, reporter));
  }

  const bool seemed_finished = run.Finished() && !starts_early;
  const v1::JobSpec needed = seemed_finished ? WithPythonRewardsAlone(run.job.spec) : run.job.spec;
  if (!starts_early) {
    ASSIGN_OR_RETURN(run.rewards, cluster.StartRewards(needed));
  }
  const auto code = run.rewards->CodeChecksums();
  run.state.mutable_inputs()->mutable_reward_code()->insert(code.begin(), code.end());
  if (before) {
    RETURN_IF_ERROR(JudgeChanges(CodeChanges(*before, run.state), spec, output, reporter));
    RestartBestIfMeasureChanged(*before, run.state, reporter);
  }
  if (run.Finished()) {
    ASSIGN_OR_RETURN(const std::string change,
                     BaseChange(RecordOf(run.state, run.state.step()), run.job.model_folder, stop));
    if (!change.empty()) return OtherModelError(spec, change);
  } else if (seemed_finished) {
    run.rewards = {};
    ASSIGN_OR_RETURN(run.rewards, cluster.StartRewards(run.job.spec));
  }
  return run;
}

}  // namespace cohort
