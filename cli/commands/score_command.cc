#include <algorithm>
#include <deque>
#include <future>
#include <optional>

#include "absl/strings/numbers.h"
#include "cli/command.h"
#include "cli/process_flags.h"
#include "cli/score_report.h"
#include "data/example.h"
#include "data/job_rows.h"
#include "data/prompt_source.h"
#include "job/file/job_file.h"
#include "learner/batch/schedule.h"
#include "learner/leader/resolve.h"
#include "model/hub/hub.h"
#include "rewards/builtins/builtins.h"
#include "rewards/reward_servers.h"
#include "rewards/scorer.h"
#include "rewards/spec/episode_spec.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

constexpr size_t kMaxGroupsUnderWay = 64;

struct ScoreFlags {
  fs::path job;
  std::string completions;
  std::vector<std::string> overrides;
  std::string python;
  bool eval = false;
  bool json = false;
};

// A line of the completions file.
struct Saved {
  int64_t row = 0;
  int32_t step = 0;  // As in completions.jsonl, or 0.
  std::string text;
  std::optional<std::vector<int32_t>> ids;
  std::optional<bool> truncated;
};

std::optional<int32_t> AsIndex(const Json& value) {
  int32_t index = 0;
  const std::string text = value.is_string() ? value.get<std::string>() : DumpJson(value);
  return absl::SimpleAtoi(text, &index) && index >= 0 ? std::optional(index) : std::nullopt;
}

absl::StatusOr<Saved> ParseSaved(Json line, int64_t rows) {
  const std::optional<int32_t> row = AsIndex(line["row"]);
  if (!row || *row >= rows) {
    return InputError("\"row\" must be a row of the job's dataset, from 0 to ", rows - 1, ".");
  }
  const Json text = line.value("text", line["completion"]);
  if (!text.is_string()) return InputError("\"text\" must hold the completion, as a string.");
  Saved saved = {.row = *row, .step = AsIndex(line["step"]).value_or(0), .text = text};
  if (const Json& ids = line["completion_ids"]; !ids.is_null()) {
    saved.ids.emplace();
    for (const Json& id : ids) saved.ids->push_back(AsIndex(id).value_or(-1));
    if (!ids.is_array() || std::ranges::count(*saved.ids, -1) > 0) {
      return InputError("\"completion_ids\" must be a list of token ids.");
    }
  }
  if (const Json& truncated = line["truncated"]; !truncated.is_null()) {
    if (!truncated.is_boolean()) return InputError("\"truncated\" must be true or false.");
    saved.truncated = truncated.get<bool>();
  }
  return saved;
}

// Whether the reward is known to read token ids, a rendered prompt or images.
bool NeedsModelFiles(const v1::RewardSpec& reward) {
  if (reward.has_builtin()) return FindBuiltin(reward.builtin())->needs_model_files;
  return reward.has_http() || reward.send_images();
}

// Gives prompts and completions as training would. Where the model's files are not to be had and
// no reward is known to need them, it gives the rows as they are written.
class Inputs {
 public:
  static absl::StatusOr<Inputs> Open(const v1::JobSpec& job, bool eval) {
    if (eval && !job.has_eval()) return InputError("--eval needs a job with an eval section.");
    Inputs inputs;
    inputs.max_length_ = eval && job.eval().max_completion_length() > 0
                             ? job.eval().max_completion_length()
                             : job.max_completion_length();
    const absl::StatusOr<ModelFolder> model =
        FindModel(job.model(), {.revision = job.model_revision(), .weights = false});
    if (model.ok()) {
      const auto split = eval ? PromptSource::Split::kEval : PromptSource::Split::kTrain;
      // Of the adapters that the job names, only the first bears on its prompts, if it is there
      // yet.
      v1::JobSpec alone = job;
      alone.clear_teacher();
      if (!IsFolder(job.lora().init_from())) alone.mutable_lora()->clear_init_from();
      ASSIGN_OR_RETURN(const ResolvedJob resolved, ResolveJob(alone, nullptr, /*gpu=*/false, {}));
      ASSIGN_OR_RETURN(inputs.source_, PromptSource::Open(resolved.spec, split, model->path, {}));
      ASSIGN_OR_RETURN(inputs.tokenizer_, Tokenizer::Load(model->path));
      inputs.end_ids_ = resolved.config.end_token_ids;
      return inputs;
    }
    const auto needy = std::ranges::find_if(job.rewards(), NeedsModelFiles);
    if (needy != job.rewards().end()) {
      return WithContext(model.status(), "reward " + needy->name() + " needs the tokenizer");
    }
    LogWarning("without the model's tokenizer, rewards get no chat template, and only the token ",
               "ids that the file gives: ", model.status().message());
    inputs.layout_ = LayoutOf(job);
    inputs.layout_.takes_images = true;
    ASSIGN_OR_RETURN(inputs.rows_, OpenRows(job, eval, {}));
    return inputs;
  }

  int64_t rows() const { return source_ ? source_->size() : rows_->size(); }

  int32_t max_length() const { return static_cast<int32_t>(max_length_); }

  absl::StatusOr<v1::Prompt> Prompt(const RewardServers& rewards, int64_t row) const {
    ASSIGN_OR_RETURN(v1::Prompt prompt, source_ ? source_->Get(row) : AsWritten(row));
    if (const absl::Status status = rewards.CheckRow(prompt); !status.ok()) {
      return WithContext(status, source_ ? source_->Locate(row) : rows_->Locate(row));
    }
    return prompt;
  }

  absl::StatusOr<ScoredText> Completion(const Saved& saved) const {
    ScoredText completion = {.text = saved.text, .truncated = saved.truncated.value_or(false)};
    std::vector<int32_t>& ids = completion.token_ids;
    if (saved.ids) {
      ids = *saved.ids;
      completion.truncated = saved.truncated.value_or(
          ids.size() >= max_length_ && std::ranges::count(end_ids_, ids.back()) == 0);
    } else if (tokenizer_) {
      ASSIGN_OR_RETURN(ids, tokenizer_->Encode(saved.text, /*add_special_tokens=*/false));
      const bool ended = !ids.empty() && std::ranges::count(end_ids_, ids.back()) > 0;
      if (!completion.truncated && !ended && !end_ids_.empty()) ids.push_back(end_ids_.front());
      completion.text = tokenizer_->RemoveControlTokens(saved.text);
    }
    return completion;
  }

 private:
  absl::StatusOr<v1::Prompt> AsWritten(int64_t row) const {
    const absl::StatusOr<Json> columns = rows_->Read(row);
    const absl::StatusOr<Example> example =
        columns.ok() ? ParseExample(*columns, layout_) : columns.status();
    if (!example.ok()) return WithContext(example.status(), rows_->Locate(row));
    v1::Prompt prompt;
    prompt.set_row(row);
    prompt.set_text(example->text);
    if (!example->messages.is_null()) prompt.set_messages_json(DumpJson(example->messages));
    prompt.set_columns_json(DumpJson(example->columns));
    prompt.set_prompt_column_json(DumpJson(example->prompt_column));
    return prompt;
  }

  size_t max_length_ = 0;
  std::unique_ptr<PromptSource> source_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::vector<int32_t> end_ids_;
  // In place of those three.
  std::optional<Dataset> rows_;
  RowLayout layout_;
};

// For rewards that follow a schedule. The rows need not be on a machine that only evaluates.
int64_t TrainingRows(const v1::JobSpec& job) {
  if (job.max_steps() > 0) return 1;
  const absl::StatusOr<Dataset> rows = OpenRows(job, /*held_out=*/false, {});
  return rows.ok() ? rows->size() : 1;
}

absl::Status Score(const ScoreFlags& flags) {
  ASSIGN_OR_RETURN(v1::JobSpec job, LoadJob(flags.job, flags.overrides));
  if (job.rewards().empty()) return InputError("the job has no rewards to score with");
  if (HasEpisodes(job))
    return InputError("saved text cannot stand for an episode. Use `cohort eval --completions`.");
  ASSIGN_OR_RETURN(const Dataset file, Dataset::Open({.paths = {flags.completions},
                                                      .key_columns = {"text", "completion"}}));
  if (file.size() == 0) return InputError(flags.completions, " has no completions");
  ASSIGN_OR_RETURN(const Inputs inputs, Inputs::Open(job, flags.eval));
  job.set_max_steps(TotalSteps(job, flags.eval ? TrainingRows(job) : inputs.rows()));
  const auto read = [&](int64_t index) -> absl::StatusOr<Saved> {
    const absl::StatusOr<Json> line = file.Read(index);
    absl::StatusOr<Saved> saved = line.ok() ? ParseSaved(*line, inputs.rows()) : line.status();
    if (!saved.ok()) return WithContext(saved.status(), file.Locate(index));
    return saved;
  };
  for (int64_t index = 0; index < file.size(); ++index) RETURN_IF_ERROR(read(index).status());

  ASSIGN_OR_RETURN(const auto servers, RewardServers::Start(job, {.python = flags.python}));
  ASSIGN_OR_RETURN(const auto scorer, Scorer::Create(servers->spec()));
  ScoreReport report(job, flags.json);
  std::deque<std::pair<int64_t, std::future<std::vector<v1::RewardOutcome>>>> under_way;
  const auto report_down_to = [&](size_t size) {
    for (; under_way.size() > size; under_way.pop_front()) {
      report.Add(under_way.front().first, under_way.front().second.get());
    }
  };
  for (int64_t index = 0; index < file.size();) {
    ASSIGN_OR_RETURN(const Saved first, read(index));
    std::vector<ScoredText> group;
    for (; index < file.size() && group.size() < job.num_generations(); ++index) {
      ASSIGN_OR_RETURN(const Saved saved, read(index));
      if (saved.row != first.row || saved.step != first.step) break;
      ASSIGN_OR_RETURN(group.emplace_back(), inputs.Completion(saved));
    }
    ASSIGN_OR_RETURN(v1::Prompt prompt, inputs.Prompt(*servers, first.row));
    const auto result = std::make_shared<std::promise<std::vector<v1::RewardOutcome>>>();
    under_way.emplace_back(first.row, result->get_future());
    scorer->Score(
        std::make_shared<v1::Prompt>(std::move(prompt)), std::move(group),
        [result](std::vector<v1::RewardOutcome> scores) { result->set_value(std::move(scores)); },
        flags.eval ? first.step : std::max(0, first.step - 1), inputs.max_length());
    report_down_to(kMaxGroupsUnderWay);
  }
  report_down_to(0);
  return report.Finish();
}

}  // namespace

void DefineScore(Command& command) {
  auto& flags = command.Keep<ScoreFlags>();
  command.Add("JOB", &flags.job, "The job file");
  command.Add("COMPLETIONS", &flags.completions,
              R"(Lines such as {"row": 0, "text": "..."}, or a run's completions.jsonl)");
  AddSetFlag(command, flags.overrides);
  AddPythonFlag(command, flags.python);
  command.Add("--eval", &flags.eval, "The rows are those of the held-out set");
  command.Add("--json", &flags.json, "Print a JSON object for each completion");
  command.Run([&flags] { return Score(flags); });
}

}  // namespace cohort
