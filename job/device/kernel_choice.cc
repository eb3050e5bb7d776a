#include "job/device/kernel_choice.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "job/methods.h"
#include "kernels/full_attention.h"
#include "kernels/timing.h"
#include "runtime/base/log.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

using kernels::Provider;

// Enough to fill any card.
constexpr int64_t kMostTimedTokens = 16384;

bool AttendsOnTensorCores(const kernels::KernelShapes& shapes) {
  return shapes.bfloat16 && kernels::FitsTensorCores(shapes.head_dim);
}

kernels::SyntheticGroups UsualBatch(const KernelContest& contest, bool training) {
  const v1::JobSpec& job = contest.job;
  kernels::SyntheticGroups batch = {1, std::max(static_cast<int>(contest.rows.mean_prompt()), 1)};
  if (training && MethodOf(job).samples) {
    const auto& forced = job.benchmark().completion_lengths();
    batch.samples.assign(forced.begin(), forced.end());
    batch.samples.resize(job.num_generations(), (job.max_completion_length() + 1) / 2);
  }
  const int64_t most =
      std::clamp<int64_t>(training ? contest.plan.micro_batch_tokens : contest.plan.prefill_tokens,
                          2, kMostTimedTokens);
  while (batch.Tokens() > most && batch.samples.size() > 1) batch.samples.pop_back();
  while (batch.Tokens() > most) {
    batch.prompt = (batch.prompt + 1) / 2;
    for (int& length : batch.samples) length = (length + 1) / 2;
  }
  batch.count = static_cast<int>(std::min<int64_t>(most / batch.Tokens(), job.prompts_per_step()));
  return batch;
}

class Referee {
 public:
  Referee(c10::Device gpu, const KernelWinners& kept)
      : card_(DescribeGpu(gpu.index()).name), kept_(kept) {}

  // `adopt` takes a winner, unless that cannot run here. `sizes` are all that `time` depends on.
  void Decide(const std::string& contest, const std::string& sizes,
              const std::function<std::string()>& time,
              const std::function<bool(const std::string&)>& adopt) {
    const std::string name = absl::StrCat(card_, ": ", contest);
    const std::string question = absl::StrCat(name, ", ", sizes);
    std::string& winner = winners_[name];
    if (const auto kept = kept_.find(name); kept != kept_.end()) {
      if (adopt(winner = kept->second)) return;
      LogWarning("this run had ", winner, " for ", contest, ", which now cannot run on ", card_);
    }
    if (adopt(winner = RecallOfCard(question).value_or(""))) return;
    adopt(winner = time());
    RememberOfCard(question, winner);
  }

  const KernelWinners& winners() const { return winners_; }

 private:
  const std::string card_;
  const KernelWinners& kept_;
  KernelWinners winners_;
};

void ChooseAttention(const KernelContest& contest, bool training, Referee& referee,
                     std::vector<Provider>& order) {
  const kernels::KernelShapes& shapes = contest.shapes[0];
  const kernels::SyntheticGroups batch = UsualBatch(contest, training);
  const std::string sizes = absl::StrCat(
      shapes.heads, " heads on ", shapes.kv_heads, " of ", shapes.head_dim, ", soft-cap ",
      shapes.attention_softcap, ", ", batch.count, " times ", batch.prompt, " + [",
      absl::StrJoin(batch.samples, " "), "] tokens, ", order.size(), " kernels");
  referee.Decide(
      training ? "attention in training" : "attention in prefill", sizes,
      [&] { return NameOf(FastestAttention(contest.gpu, shapes, batch, training, order)); },
      [&](const std::string& name) {
        const auto winner = std::ranges::find(order, name, kernels::NameOf);
        if (winner == order.end()) return false;
        std::rotate(order.begin(), winner, winner + 1);
        return true;
      });
}

void ChooseQuantizedRows(const KernelContest& contest, Referee& referee, int& rows) {
  const kernels::KernelShapes& shapes = contest.shapes[0];
  const int bits = contest.model.quantization ? contest.model.quantization->bits : 4;
  referee.Decide(
      "rows multiplied from codes",
      absl::StrCat(shapes.inner, " by ", shapes.hidden, " in ", bits, " bits"),
      [&] {
        return absl::StrCat(
            kernels::MostRowsFromCodes(contest.gpu, shapes.inner, shapes.hidden, bits));
      },
      [&](const std::string& number) { return absl::SimpleAtoi(number, &rows); });
}

}  // namespace

KernelWinners ChooseFastestKernels(const KernelContest& contest, const KernelWinners& kept,
                                   kernels::Choices& choices) {
  const kernels::KernelShapes& shapes = contest.shapes[0];
  Referee referee(contest.gpu, kept);
  if (AttendsOnTensorCores(shapes) && shapes.learns)
    ChooseAttention(contest, /*training=*/true, referee, choices.training);
  if (AttendsOnTensorCores(shapes) && shapes.generates)
    ChooseAttention(contest, /*training=*/false, referee, choices.prefill);
  if (shapes.bfloat16 && shapes.quantized && shapes.generates)
    ChooseQuantizedRows(contest, referee, choices.quantized_rows);
  return referee.winners();
}

std::string DescribeKernels(const KernelContest& contest, const kernels::Choices& choices) {
  const kernels::KernelShapes& first = contest.shapes[0];
  const auto packed = [&](bool training) {
    return AttendsOnTensorCores(first) ? NameOf(choices.attention(training)[0]) : "the plain twin";
  };
  std::vector<std::string> parts;
  if (first.learns) parts.push_back("training: " + packed(/*training=*/true));
  if (first.generates) {
    parts.push_back("prefill: " + packed(/*training=*/false));
    parts.push_back("decoding: " + NameOf(Provider::kOwn));
  }
  for (const kernels::KernelShapes& shapes : contest.shapes) {
    if (AttendsOnTensorCores(first) && !AttendsOnTensorCores(shapes))
      parts.push_back(absl::StrCat("heads of ", shapes.head_dim, ": the plain twin"));
  }
  if (first.tower_head_dim > 0) {
    const bool flash =
        choices.tower_flash && kernels::TowerSuitsFlash(first.bfloat16, first.tower_head_dim);
    parts.push_back("the tower: " +
                    (flash ? NameOf(Provider::kFlash) : "memory-efficient attention"));
  }
  std::string text =
      absl::StrCat("attention on ", contest.gpu.str(), " (", DescribeGpu(contest.gpu.index()).name,
                   "), ", absl::StrJoin(parts, "; "));
  if (first.expert_inner > 0) {
    const bool grouped = choices.grouped_product && first.bfloat16 && !first.quantized &&
                         DescribeGpu(contest.gpu.index()).is_hopper();
    const bool own = first.bfloat16 && (first.hidden | first.expert_inner) % 64 == 0;
    absl::StrAppend(&text, ". Experts in prefill and training: ",
                    grouped ? NameOf(Provider::kGroupedProduct)
                    : own   ? NameOf(Provider::kOwn)
                            : "cuBLAS for each");
  }
  if (first.quantized)
    absl::StrAppend(&text, ". Up to ", choices.quantized_rows, " rows are multiplied from codes");
  return text;
}

}  // namespace cohort
