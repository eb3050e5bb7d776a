#include "learner/rank/untrained_tokens.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// Of a row's length, or of a usual row's where the unused ones are all but zero, as in Llama 3.
constexpr double kLeastDistance = 0.05, kLeastOfUsual = 0.01;
// The work is done on the CPU, since the memory plan has no room for it.
constexpr int64_t kRowsAtOnce = 1024;

// For each of the `chosen` rows, how many rows are as good as equal to it, with itself.
at::Tensor CountTwins(const Matrix& weight, const at::Tensor& banned,
                      const std::vector<int64_t>& chosen) {
  const auto on_cpu = [&](int64_t begin, int64_t end) {
    const at::Tensor ids = at::arange(begin, std::min(end, kernels::RowsOf(weight)), at::kLong);
    const auto* const plain = std::get_if<at::Tensor>(&weight);
    return (plain ? plain->slice(0, begin, end).cpu() : kernels::SelectRows(weight, ids))
        .to(at::kFloat);
  };
  std::vector<at::Tensor> own;
  own.reserve(chosen.size());
  for (const int64_t row : chosen) own.push_back(on_cpu(row, row + 1));
  const at::Tensor rows = at::cat(own);  // [chosen, hidden]
  const at::Tensor squares = rows.square().sum(1, /*keepdim=*/true);
  const double usual = on_cpu(0, kRowsAtOnce).square().sum(1).mean().item<double>();
  const at::Tensor least = (squares * (kLeastDistance * kLeastDistance))
                               .clamp_min(usual * kLeastOfUsual * kLeastOfUsual);
  at::Tensor twins = at::zeros({rows.size(0)}, at::kLong);
  for (int64_t begin = 0; begin < kernels::RowsOf(weight); begin += kRowsAtOnce) {
    const at::Tensor others = on_cpu(begin, begin + kRowsAtOnce);
    const at::Tensor distances =
        squares + others.square().sum(1) - 2 * kernels::Project(rows, others);
    at::Tensor is_near = distances.lt(least);
    if (banned.defined())
      is_near &= banned.slice(0, begin, begin + kRowsAtOnce).cpu().logical_not();
    twins += is_near.sum(1);
  }
  return twins;
}

}  // namespace

absl::Status CheckLearnable(const Model& model, const v1::RowSizes& sizes) {
  const Interval own = model.config.OwnIds();
  std::vector<int64_t> rows;
  for (const int32_t id : sizes.answer_marks()) {
    if (id >= own.begin && id < own.begin + own.size) rows.push_back(id - own.begin);
  }
  if (rows.empty()) return absl::OkStatus();
  const at::Tensor twins = CountTwins(model.decoder.output_weight(), model.banned, rows);
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    const int64_t others = twins[index].item<int64_t>() - 1;
    if (others <= 0) continue;
    const auto id = static_cast<int32_t>(own.begin + rows[index]);
    return InputError(
        "the answers have the token ", model.tokenizer->Decode({&id, 1}, false),
        ", on which the model was never trained: its output layer cannot tell it from ",
        Counted(others, "other token"),
        ", and no adapter changes that. Start from the instruct model, or set chat_template "
        "to one whose answers have only tokens that the model knows, such as its eos_token.");
  }
  return absl::OkStatus();
}

}  // namespace cohort
