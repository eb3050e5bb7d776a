#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "cli/command.h"
#include "cli/commands/show_row.h"
#include "cli/process_flags.h"
#include "data/job_rows.h"
#include "data/overlap.h"
#include "data/prompt_source.h"
#include "data/row_sizes.h"
#include "job/file/job_file.h"
#include "job/methods.h"
#include "learner/leader/resolve.h"
#include "learner/leader/teacher.h"
#include "rewards/reward_servers.h"
#include "rewards/scorer.h"
#include "rewards/spec/episode_spec.h"
#include "rewards/spec/reward_spec.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "runtime/machine/readings.h"
#include "services/checks/forecast.h"

namespace cohort {
namespace {

struct CheckFlags {
  fs::path job;
  std::vector<std::string> overrides;
  bool json = false;
  bool decode = false;
  bool settings_only = false;
  std::optional<int> show;
  bool held_out = false;
  fs::path image_folder;
  std::string python;
  std::optional<int> gpus;
  double card_gib = 0;
};

absl::Status CheckRewardFiles(const v1::JobSpec& job) {
  for (const v1::RewardSpec& reward : job.rewards()) {
    const PythonTarget target = PythonTarget::Parse(reward.python());
    if (target.is_file() && !IsFile(target.source)) {
      return InputError("reward ", reward.name(), ": there is no file ", target.source);
    }
  }
  return absl::OkStatus();
}

// Python rewards are loaded, to learn what they need, and an environment is asked for its tools.
// Reward servers need not be up yet.
absl::StatusOr<std::shared_ptr<RewardServers>> LoadRewards(const CheckFlags& flags,
                                                           v1::JobSpec job) {
  auto& rewards = *job.mutable_rewards();
  // A built-in stands in for each server, so that the job is still seen to have other rewards.
  for (v1::RewardSpec& reward : rewards) {
    if (!reward.has_grpc() && !reward.has_http()) continue;
    const std::string name = reward.name();
    reward.Clear();
    reward.set_name(name);
    reward.set_builtin("random");
  }
  if (std::ranges::none_of(rewards, &v1::RewardSpec::has_python) && !HasEpisodes(job))
    return nullptr;
  return RewardServers::Start(job, {.python = flags.python});
}

using CheckRow = std::function<absl::Status(const v1::Prompt&)>;

// One split, and what a pass over it found.
struct Findings {
  const char* name;  // Its key in the job file.
  std::unique_ptr<PromptSource> source;
  RowScan scan;

  // Those that the model does not see, and that no reward names.
  std::vector<std::string> UnusedColumns(const v1::JobSpec& job) const {
    std::vector<std::string> unused;
    for (const std::string& column : scan.unread_columns) {
      const auto names_it = [&](const v1::RewardSpec& reward) {
        return absl::StartsWithIgnoreCase(reward.column() + ".", column + ".");
      };
      if (std::ranges::none_of(job.rewards(), names_it)) unused.push_back(column);
    }
    return unused;
  }

  Json ToJson(const v1::JobSpec& job) const {
    Json bad_rows = Json::array();
    for (const BadRow& bad : scan.bad_rows) {
      bad_rows.push_back(
          {{"row", bad.row}, {"reason", bad.reason}, {"place", source->Locate(bad.row)}});
    }
    Json report = {
        {"rows", scan.rows},
        {"layout", absl::StrJoin(scan.layouts, ", ")},
        {"unused_columns", UnusedColumns(job)},
        {"bad_rows", std::move(bad_rows)},
        {"images", scan.images},
        {"prompt_tokens",
         {{"min", scan.min_tokens}, {"max", scan.max_tokens}, {"total", scan.total_tokens}}}};
    if (scan.targets > 0) report["target_tokens"] = scan.targets;
    return report;
  }

  void Print(const v1::JobSpec& job) const {
    for (const BadRow& bad : scan.bad_rows) {
      PrintLine(Hanging(absl::StrCat(source->Locate(bad.row), ": ", bad.reason)));
    }
    std::string line = absl::StrCat(name, ": ", Counted(scan.rows, "row"), ", ",
                                    WithCommas(std::ssize(scan.bad_rows)), " bad");
    if (scan.images > 0) absl::StrAppend(&line, "; ", Counted(scan.images, "image"));
    if (scan.good_rows() > 0) {
      absl::StrAppend(&line, scan.targets > 0 ? "; rows of " : "; prompts of ",
                      WithCommas(scan.min_tokens), " to ", WithCommas(scan.max_tokens), " tokens, ",
                      WithCommas(scan.total_tokens), " in all");
    }
    if (scan.targets > 0)
      absl::StrAppend(&line, ", of which ", WithCommas(scan.targets), " are targets");
    PrintLine(line);
    if (scan.layouts.empty()) return;
    line = absl::StrCat(name, " layout: ", absl::StrJoin(scan.layouts, ", "));
    if (const std::vector<std::string> unused = UnusedColumns(job); !unused.empty()) {
      const bool has_code =
          HasEpisodes(job) || !std::ranges::all_of(job.rewards(), &v1::RewardSpec::has_builtin);
      absl::StrAppend(&line,
                      has_code ? "; columns that only your code may use: " : "; unused columns: ",
                      DumpJson(unused));
    }
    PrintLine(line);
  }

  // Whether the job would get through these rows.
  absl::Status Verdict(const v1::JobSpec& job) const {
    if (scan.bad_rows.empty()) return absl::OkStatus();
    if (scan.good_rows() == 0) return InputError(name, " has no usable row");
    if (SkipsBadRows(job)) return absl::OkStatus();
    return InputError(name, " has ", Counted(std::ssize(scan.bad_rows), "bad row"),
                      ", and the job would stop at the first that it reads. Mend each, or set "
                      "dataset.on_bad_row to skip.");
  }
};

// What the job needs of a GPU, and whether the cards have it.
struct MemoryFindings {
  MemoryNeed need;
  int shards = 1;
  absl::Status verdict;
  std::string placement;

  Json ToJson() const {
    return {{"weights", need.weights},
            {"learner", need.learner},
            {"worker", need.worker},
            {"one_gpu", need.both}};
  }

  void Print() const {
    PrintLine(absl::StrCat(
        "GPU memory: at least ", HumanBytes(need.both),
        shards > 1 ? absl::StrCat(" on each of ", shards, " GPUs, or ") : " on one GPU, or ",
        HumanBytes(std::max(need.learner, need.worker)), " on each of several"));
    if (!placement.empty()) PrintLine("placement: " + placement);
  }
};

absl::StatusOr<MemoryFindings> CheckMemory(const CheckFlags& flags, const ResolvedJob& job,
                                           const std::vector<Findings>& splits) {
  const v1::JobSpec& spec = job.spec;
  v1::RowSizes rows;
  for (const Findings& findings : splits) {
    CoverRows(findings.scan, rows);
    if (LimitStandsForRows(*findings.source, spec)) CoverPromptLimit(*findings.source, spec, rows);
  }
  RETURN_IF_ERROR(CheckTeacherReads(job, rows));
  v1::MachineReadings machine;
  if (flags.gpus != 0) ReadGpus(machine);
  // Whatever runs on the cards now may have ended when the job starts.
  for (v1::GpuReading& gpu : *machine.mutable_gpus()) gpu.clear_free_memory_bytes();
  Card card = CardOf(machine);
  if (flags.card_gib > 0) card.memory_bytes = static_cast<int64_t>(flags.card_gib * (1 << 30));
  const int own = static_cast<int>(TrainingGpus(machine).size());
  const int gpus = flags.gpus.value_or(flags.card_gib > 0 ? 1 : own);
  const CostModel plan(job.config, job.spec, rows, card, {}, job.teacher);
  MemoryFindings findings{plan.memory(), ShardsOf(spec)};
  if (gpus > 0) {
    const absl::StatusOr<Decision> decision = Choose(plan, gpus);
    findings.verdict = decision.status();
    if (decision.ok() && gpus > 1) findings.placement = decision->reason;
  }
  if (!findings.verdict.ok() && flags.card_gib == 0) {
    findings.verdict = InputError(findings.verdict.message(),
                                  " For other cards pass --card-gib, and for a CPU --gpus 0.");
  }
  return findings;
}

absl::Status CheckRows(const CheckFlags& flags, const ResolvedJob& resolved,
                       const CheckRow& check) {
  const v1::JobSpec& job = resolved.spec;
  std::vector<Findings> splits;
  for (const auto& [name, split] :
       {std::pair("dataset", PromptSource::Split::kTrain), {"eval", PromptSource::Split::kEval}}) {
    if (split == PromptSource::Split::kEval && !job.has_eval()) continue;
    ASSIGN_OR_RETURN(auto source,
                     PromptSource::Open(job, split, resolved.model_folder, PathPolicy()));
    splits.push_back({name, std::move(source)});
  }
  Overlap overlap;
  for (Findings& findings : std::views::reverse(splits)) {
    const auto add = &findings == &splits.front() ? &Overlap::AddTraining : &Overlap::AddHeldOut;
    const ScanOptions options = {.decode_images = flags.decode,
                                 .threads = ScanThreads(),
                                 .check = [&](const v1::Prompt& prompt) {
                                   RETURN_IF_ERROR(check(prompt));
                                   (overlap.*add)(prompt);
                                   return absl::OkStatus();
                                 }};
    ASSIGN_OR_RETURN(findings.scan, ScanRows(*findings.source, options));
  }
  absl::Status verdict;
  for (const Findings& findings : splits) {
    verdict.Update(findings.Verdict(job));
    if (!flags.json) findings.Print(job);
  }
  if (overlap.count() > 0) LogWarning(overlap.Warning());
  ASSIGN_OR_RETURN(const MemoryFindings memory, CheckMemory(flags, resolved, splits));
  verdict.Update(memory.verdict);
  if (!flags.json && splits.front().scan.good_rows() > 0) memory.Print();
  if (flags.json) {
    Json report = splits.front().ToJson(job);
    report["gpu_memory_bytes"] = memory.ToJson();
    if (job.has_eval()) {
      report["eval"] = splits.back().ToJson(job);
      report["eval"]["also_training_rows"] = overlap.count();
    }
    PrintLine(DumpJson(report));
  }
  return verdict;
}

absl::Status CheckOneRow(const CheckFlags& flags, const ResolvedJob& job, const CheckRow& check) {
  const int row = *flags.show;
  const auto split = flags.held_out ? PromptSource::Split::kEval : PromptSource::Split::kTrain;
  ASSIGN_OR_RETURN(const auto source,
                   PromptSource::Open(job.spec, split, job.model_folder, PathPolicy()));
  if (row < 0 || row >= source->size()) {
    return InputError("there is no row ", row, ". The rows are 0 to ", source->size() - 1, ".");
  }
  ASSIGN_OR_RETURN(const v1::Prompt prompt, source->Get(row));
  RETURN_IF_ERROR(ShowRow(*source, prompt, {job.model_folder, flags.image_folder, flags.json}));
  return WithContext(check(prompt), source->Locate(row));
}

absl::Status CheckJob(const CheckFlags& flags) {
  if (!flags.show && (flags.held_out || !flags.image_folder.empty())) {
    return InputError(flags.held_out ? "--eval" : "--save-images", " needs --show ROW");
  }
  ASSIGN_OR_RETURN(const v1::JobSpec job, LoadJob(flags.job, flags.overrides));
  RETURN_IF_ERROR(CheckRewardFiles(job));
  if (flags.settings_only) return absl::OkStatus();
  ASSIGN_OR_RETURN(ResolvedJob resolved, ResolveJob(job, nullptr, /*gpu=*/true, {}));
  ASSIGN_OR_RETURN(const auto python, LoadRewards(flags, job));
  if (python) resolved.AdoptTools(python->spec());
  const CheckRow check = [&](const v1::Prompt& prompt) {
    if (python) RETURN_IF_ERROR(python->CheckRow(prompt));
    return CheckRewardColumns(job, prompt);
  };
  return (flags.show ? CheckOneRow : CheckRows)(flags, resolved, check);
}

}  // namespace

void DefineCheck(Command& command) {
  auto& flags = command.Keep<CheckFlags>();
  command.Add("JOB", &flags.job, "The job file");
  AddSetFlag(command, flags.overrides);
  AddPythonFlag(command, flags.python);
  command.Add("--json", &flags.json, "Print one JSON object");
  command.Add("--settings-only", &flags.settings_only, "Read neither the model nor the rows");
  command.Add("--decode", &flags.decode, "Decode each image, to find damage past its header");
  command.Add("--show", &flags.show, "Print the prompt that the model sees for this row, from 0",
              {.value_name = "ROW"});
  command.Add("--eval", &flags.held_out, "With --show, take the row from the held-out rows");
  command.Add("--save-images", &flags.image_folder, "With --show, save the resized images here",
              {.value_name = "DIR"});
  command.Add("--gpus", &flags.gpus, "Check the memory for so many GPUs, not for this machine's",
              {.range = {0, 1 << 20}});
  command.Add("--card-gib", &flags.card_gib, "The memory of each of those GPUs",
              {.range = {1, 4096}});
  command.Run([&flags] { return CheckJob(flags); });
}

}  // namespace cohort
