#include "learner/batch/batch.h"

#include <algorithm>
#include <map>

#include "job/loss_types.h"
#include "learner/batch/packing.h"

namespace cohort {
namespace {

int TrainedLength(const v1::JobSpec& spec, const v1::Sample& sample) {
  return spec.mask_truncated_completions() && sample.truncated() ? 0 : sample.token_ids_size();
}

double TokenWeight(const v1::JobSpec& spec, int length, double completions, double trained_tokens) {
  if (length == 0) return 0;
  const LossType::Divisor divisor = FindLossType(spec.loss_type())->divisor;
  if (divisor == LossType::kStepTokens) return 1 / trained_tokens;
  return 1 / (completions *
              (divisor == LossType::kCompletionLength ? length : spec.max_completion_length()));
}

}  // namespace

Batch PlanBatch(const v1::JobSpec& spec, std::span<const Rollout> rollouts, int ranks,
                int micro_batch_tokens) {
  std::vector<Rewards> rewards;
  for (const Rollout& rollout : rollouts) rewards.push_back(rollout.rewards);
  Batch batch{.advantages = Advantages(rewards, spec.scale_rewards())};

  std::vector<GroupShape> shapes;
  double completions = 0;
  bool any_work = false;
  for (size_t group = 0; group < rollouts.size(); ++group) {
    GroupShape& shape = shapes.emplace_back();
    shape.prefix = rollouts[group].assignment->prompt().token_ids_size() - 1;
    for (const v1::Sample& sample : rollouts[group].group.samples()) {
      const int length = TrainedLength(spec, sample);
      const bool has_gradient =
          spec.beta() > 0 || batch.advantages[group][shape.lengths.size()] != 0;
      any_work |= shape.lengths.emplace_back(has_gradient ? length : 0) > 0;
      batch.trained_tokens += length;
      ++completions;
    }
  }
  // One sample is computed even so, because the log-prob gap is measured at every step.
  if (!any_work) shapes[0].lengths[0] = rollouts[0].group.samples(0).token_ids_size();

  for (const Parts& share : SpreadOverRanks(shapes, ranks)) {
    v1::ComputeGradient& work = batch.work.emplace_back();
    std::map<int, int> prompt_of_group;
    for (const Part& part : share) {
      prompt_of_group[part.group] = work.prompts_size();
      v1::TrainingPrompt& prompt = *work.add_prompts();
      const v1::Prompt& source = rollouts[part.group].assignment->prompt();
      prompt.set_serial(rollouts[part.group].serial);
      prompt.mutable_prompt()->set_row(source.row());
      *prompt.mutable_prompt()->mutable_token_ids() = source.token_ids();
      *prompt.mutable_prompt()->mutable_images() = source.images();
    }
    int64_t& tokens = batch.tokens.emplace_back();
    for (const Parts& parts : FillMicroBatches(shapes, share, micro_batch_tokens)) {
      tokens += CountTokens(shapes, parts);
      v1::MicroBatch& micro_batch = *work.add_micro_batches();
      for (const Part& part : parts) {
        v1::MicroBatch::Part& planned = *micro_batch.add_parts();
        planned.set_prompt(prompt_of_group[part.group]);
        for (const int index : part.samples) {
          const v1::Sample& source = rollouts[part.group].group.samples(index);
          v1::TrainingSample& sample = *planned.add_samples();
          sample.set_index(index);
          *sample.mutable_token_ids() = source.token_ids();
          *sample.mutable_logprobs() = source.logprobs();
          sample.set_advantage(batch.advantages[part.group][index]);
          sample.set_weight(TokenWeight(spec, TrainedLength(spec, source), completions,
                                        static_cast<double>(batch.trained_tokens)));
        }
      }
    }
  }
  return batch;
}

}  // namespace cohort
