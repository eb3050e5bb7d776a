#include "cli/command.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kJobFile =
    R"(## A Cohort job. Paths start at this file. docs/job-file.md lists every setting.
## To use a line that starts with a single #, remove the #.

## A Hugging Face hub id or a folder.
model: Qwen/Qwen3-0.6B

## grpo learns from rewards, sft from the rows' answers, and distill from a teacher.
method: grpo

## Rows such as {"prompt": "What is 6 times 7?", "answer": "42"}.
dataset:
  path: train.jsonl
  # system_prompt: Think step by step, and end with the answer.
  # on_bad_row: skip

## Held-out rows, which show whether the model is learning.
# eval: {path: test.jsonl, every_steps: 50}

## A completion's reward is the weighted sum of these.
rewards:
  - {builtin: numeric_answer, column: answer}
  # - {python: "rewards.py:my_reward", weight: 0.5}
  # - {grpc: "127.0.0.1:7100"}

lora: {r: 16, lora_alpha: 32}

## A step samples num_generations completions for each of prompts_per_step prompts, and moves the
## adapter towards those that scored above their group.
max_steps: 200
prompts_per_step: 8
num_generations: 8
max_completion_length: 512
temperature: 1.0
learning_rate: 2e-5

## dapo, grpo, dr_grpo, cispo or sapo.
loss_type: dapo
## The weight of the KL penalty against the starting policy.
beta: 0.0
## How many steps generation may run ahead of learning. 0 is on-policy and reproducible.
max_staleness: 1

## Arguments of the model's chat template.
# chat_template_kwargs: {enable_thinking: false}

seed: 0
save_steps: 50
## Writes every sample, with its reward, to completions.jsonl.
log_completions: true
## The default is runs/ and this file's name. Running the job again resumes from there.
# output_dir: runs/first
)";

absl::Status Init(const fs::path& path) {
  if (fs::exists(fs::symlink_status(path))) {
    return InputError(path.string(), " exists. Give another name, as in `cohort init new.yaml`.");
  }
  if (path.has_parent_path()) RETURN_IF_ERROR(CreateFolders(path.parent_path()));
  RETURN_IF_ERROR(WriteFileAtomically(path, kJobFile));
  PrintLine(absl::StrCat("Wrote ", path.string(), ". Give it your model, rows and rewards, and ",
                         "then try it with `cohort check` and run it with `cohort train`."));
  return absl::OkStatus();
}

}  // namespace

void DefineInit(Command& command) {
  auto& path = command.Keep<fs::path>() = "job.yaml";
  command.Add("JOB", &path, "The file to write", {.optional = true});
  command.Run([&path] { return Init(path); });
}

}  // namespace cohort
