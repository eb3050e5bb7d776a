#include "rollout/engine/engine_size.h"

#include <algorithm>

#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {

absl::StatusOr<Scheduler::Options> SizeEngine(const Model& model, const v1::JobSpec& spec,
                                              int prompt_tokens, int64_t memory) {
  const ModelConfig& config = model.config;
  const bool gpu = model.device().is_cuda();
  const auto pages_for = [](int64_t tokens) {
    return (tokens + kernels::kPageTokens - 1) / kernels::kPageTokens;
  };
  const int64_t groups = int64_t{spec.prompts_per_step()} * (spec.max_staleness() + 1);
  const int64_t rows = spec.max_decode_batch() > 0
                           ? spec.max_decode_batch()
                           : std::clamp<int64_t>(groups * spec.num_generations(),
                                                 spec.has_eval() ? 64 : 1, gpu ? 768 : 64);
  const int prefill_tokens = gpu ? 8192 : 2048;
  const int completion =
      std::max(spec.max_completion_length(), spec.eval().max_completion_length());
  const int prompt = std::max(prompt_tokens, spec.max_prompt_length());

  const int64_t page_bytes = 2 * std::ssize(config.layers) * config.num_kv_heads * config.head_dim *
                             kernels::kPageTokens * model.options.dtype().itemsize();
  // The logits, and as much again for padding rows and the graphs' other tensors.
  const int64_t scratch =
      2 * rows * config.vocab_size * 4 +
      2 * int64_t{prefill_tokens + prompt + completion} * model.decoder.InferenceBytesPerToken();
  const int64_t affordable = std::max<int64_t>((memory - scratch) / page_bytes, 0);
  // Room for a full batch with prompts twice as long as those seen, and for the longest allowed.
  const int64_t longest = spec.max_prompt_length() > 0 ? prompt : config.max_positions;
  const int64_t prompts = spec.has_eval() ? rows : std::min(groups, rows);
  const int64_t useful = rows * (pages_for(completion) + 1) +
                         prompts * pages_for(std::min(2 * int64_t{prompt_tokens}, longest)) +
                         pages_for(longest);
  const int64_t pages =
      spec.kv_cache_tokens() > 0 ? pages_for(spec.kv_cache_tokens()) : std::min(useful, affordable);
  const int64_t least = pages_for(prompt) + pages_for(completion);
  if (pages > affordable || least > affordable) {
    return InputError(
        "the worker has ", HumanBytes(std::max<int64_t>(memory, 0)), " free, but decoding needs ",
        HumanBytes(scratch + std::max(pages, least) * page_bytes), ". Lower ",
        pages > affordable ? "kv_cache_tokens"
                           : "max_completion_length, max_prompt_length or max_decode_batch",
        ".");
  }
  if (pages < least) {
    return InputError("kv_cache_tokens is ", WithCommas(spec.kv_cache_tokens()),
                      ", but one prompt and completion need ",
                      WithCommas(least * kernels::kPageTokens));
  }
  return Scheduler::Options{static_cast<int>(pages), kernels::kPageTokens, static_cast<int>(rows),
                            prefill_tokens};
}

}  // namespace cohort
