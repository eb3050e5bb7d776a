#include "learner/batch/batch.h"

#include <algorithm>
#include <functional>
#include <map>

#include "job/loss_types.h"
#include "job/methods.h"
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

// Spreads the groups over the ranks. `add_prompt` fills in a group's prompt, once for each rank
// that has some of it, and `add_sample` each sample of a part.
void Distribute(std::span<const GroupShape> shapes, std::span<const LearnerSize> learners,
                const std::function<void(int group, v1::TrainingPrompt&)>& add_prompt,
                const std::function<void(int group, int sample, v1::MicroBatch::Part&)>& add_sample,
                Batch& batch) {
  std::vector<double> speeds;
  for (const LearnerSize& learner : learners) speeds.push_back(learner.speed);
  for (const Parts& share : SpreadOverRanks(shapes, speeds)) {
    const int micro_batch_tokens = learners[batch.work.size()].micro_batch_tokens;
    v1::ComputeGradient& work = batch.work.emplace_back();
    std::map<int, int> prompt_of_group;
    for (const Part& part : share) {
      prompt_of_group[part.group] = work.prompts_size();
      add_prompt(part.group, *work.add_prompts());
    }
    int64_t& tokens = batch.tokens.emplace_back();
    for (const Parts& parts : FillMicroBatches(shapes, share, micro_batch_tokens)) {
      tokens += CountTokens(shapes, parts);
      v1::MicroBatch& micro_batch = *work.add_micro_batches();
      for (const Part& part : parts) {
        v1::MicroBatch::Part& planned = *micro_batch.add_parts();
        planned.set_prompt(prompt_of_group[part.group]);
        for (const int index : part.samples) add_sample(part.group, index, planned);
      }
    }
  }
}

// Each sequence is a prompt without samples, whose own tokens are the targets.
Batch PlanAnswers(std::span<const Rollout> rows, std::span<const LearnerSize> learners) {
  Batch batch;
  std::vector<std::pair<const Rollout*, const v1::Sequence*>> sequences;
  std::vector<GroupShape> shapes;
  for (const Rollout& row : rows) {
    for (const v1::Sequence& sequence : row.assignment->prompt().sequences()) {
      sequences.emplace_back(&row, &sequence);
      shapes.push_back({.lengths = {sequence.token_ids_size() - 1}});
      batch.trained_tokens += sequence.targets_size();
    }
  }
  const auto add_prompt = [&](int index, v1::TrainingPrompt& planned) {
    const auto [row, sequence] = sequences[index];
    const v1::Prompt& source = row->assignment->prompt();
    planned.set_serial(row->serial);
    *planned.mutable_targets() = sequence->targets();
    planned.set_target_weight(1 / static_cast<double>(batch.trained_tokens));
    v1::Prompt& prompt = *planned.mutable_prompt();
    prompt.set_row(source.row());
    *prompt.mutable_token_ids() = sequence->token_ids();
    for (int image = 0; image < sequence->image_starts_size(); ++image) {
      (*prompt.add_images() = source.images(image)).set_first_token(sequence->image_starts(image));
    }
  };
  Distribute(shapes, learners, add_prompt, [](int, int, v1::MicroBatch::Part&) {}, batch);
  return batch;
}

// What a learner computes as one sequence: a sample, or a branch of its episode.
struct Piece {
  int sample = 0;
  const v1::Episode::Branch* branch = nullptr;
  int first_target = 0;  // Among the sample's.
};

std::vector<Piece> PiecesOf(const v1::Group& group) {
  std::vector<Piece> pieces;
  for (int index = 0; index < group.samples_size(); ++index) {
    if (!group.has_shared()) pieces.push_back({index});
    int first_target = 0;
    for (const v1::Episode::Branch& branch : group.samples(index).episode().branches()) {
      pieces.push_back({index, &branch, first_target});
      first_target += branch.targets_size();
    }
  }
  return pieces;
}

const v1::Prompt& SharedPrompt(const Rollout& rollout) {
  return rollout.group.has_shared() ? rollout.group.shared() : rollout.assignment->prompt();
}

void AddTokens(const v1::Sample& source, const Piece& piece, v1::TrainingSample& sample) {
  const int count =
      piece.branch != nullptr ? piece.branch->targets_size() : source.token_ids_size();
  const auto first = source.logprobs().begin() + piece.first_target;
  sample.mutable_logprobs()->Add(first, first + count);
  *sample.mutable_token_ids() =
      piece.branch != nullptr ? piece.branch->path().token_ids() : source.token_ids();
  sample.set_routing(piece.branch != nullptr ? piece.branch->routing() : source.routing());
  if (piece.branch == nullptr) return;
  *sample.mutable_targets() = piece.branch->targets();
  *sample.mutable_images() = piece.branch->path().images();
}

Batch PlanSamples(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                  std::span<const LearnerSize> learners) {
  std::vector<Rewards> rewards;
  for (const Rollout& rollout : rollouts) rewards.push_back(rollout.rewards);
  Batch batch{.advantages = Advantages(rewards, RewardScaleOf(spec))};

  std::vector<GroupShape> shapes;
  std::vector<std::vector<Piece>> pieces;
  double completions = 0;
  bool any_work = false;
  const auto rows_of = [&](size_t group, const Piece& piece) {
    return piece.branch != nullptr ? piece.branch->path().token_ids_size()
                                   : rollouts[group].group.samples(piece.sample).token_ids_size();
  };
  for (size_t group = 0; group < rollouts.size(); ++group) {
    const auto& samples = rollouts[group].group.samples();
    for (const v1::Sample& sample : samples) batch.trained_tokens += TrainedLength(spec, sample);
    completions += samples.size();
    GroupShape& shape = shapes.emplace_back(SharedPrompt(rollouts[group]).token_ids_size() - 1);
    if (const size_t home = rollouts[group].group.learner();
        rollouts[group].group.has_learner() && home < learners.size()) {
      shape.home = static_cast<int>(home);
      shape.saved_at_home = static_cast<int>(shape.prefix * learners[home].prompt_saving);
    }
    for (const Piece& piece : pieces.emplace_back(PiecesOf(rollouts[group].group))) {
      const bool has_gradient =
          TrainedLength(spec, samples[piece.sample]) > 0 &&
          (LearnsFromFlatGroups(spec) || batch.advantages[group][piece.sample] != 0);
      shape.lengths.push_back(has_gradient ? rows_of(group, piece) : 0);
      any_work |= has_gradient;
    }
  }
  // One sample is computed even so, because the log-prob gap is measured at every step.
  for (size_t group = 0; group < rollouts.size() && !any_work; ++group) {
    any_work = !pieces[group].empty();
    if (any_work) shapes[group].lengths[0] = rows_of(group, pieces[group][0]);
  }

  const auto add_prompt = [&](int group, v1::TrainingPrompt& prompt) {
    const v1::Prompt& source = SharedPrompt(rollouts[group]);
    prompt.set_serial(rollouts[group].serial);
    prompt.set_routing(rollouts[group].group.routing());
    prompt.mutable_prompt()->set_row(rollouts[group].assignment->prompt().row());
    *prompt.mutable_prompt()->mutable_token_ids() = source.token_ids();
    *prompt.mutable_prompt()->mutable_images() = source.images();
  };
  const auto add_sample = [&](int group, int index, v1::MicroBatch::Part& part) {
    const Piece& piece = pieces[group][index];
    const v1::Sample& source = rollouts[group].group.samples(piece.sample);
    v1::TrainingSample& sample = *part.add_samples();
    sample.set_index(index);
    AddTokens(source, piece, sample);
    sample.set_advantage(batch.advantages[group][piece.sample]);
    sample.set_weight(TokenWeight(spec, TrainedLength(spec, source), completions,
                                  static_cast<double>(batch.trained_tokens)));
  };
  Distribute(shapes, learners, add_prompt, add_sample, batch);
  return batch;
}

}  // namespace

Batch PlanBatch(const v1::JobSpec& spec, std::span<const Rollout> rollouts,
                std::span<const LearnerSize> learners) {
  return MethodOf(spec).samples ? PlanSamples(spec, rollouts, learners)
                                : PlanAnswers(rollouts, learners);
}

}  // namespace cohort
