#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/matrix.h"

// The two readers of the output layer. Both use log_softmax(softcap(logits) / temperature) over the
// ids that are not banned, so that sampler and learner see one policy.
namespace cohort::kernels {

struct LogitOptions {
  float temperature = 1;
  float softcap = 0;  // 0 is none.
  at::Tensor banned;  // [vocabulary] bool on the logits' device, or undefined.
};

// How one row is drawn.
struct RowSampling {
  float temperature = 1;  // 0 takes the top id, and gives its log-prob at temperature 1.
  // These narrow what is drawn, top_k first, but do not change the log-prob.
  float top_k = 0;
  float top_p = 1;
};

struct SamplingOptions {
  at::Tensor rows;  // [rows, 3] float32 on the logits' device: each row's RowSampling.
  float softcap = 0;
  at::Tensor banned;
};

struct Samples {
  at::Tensor tokens;    // [rows] int64. -1 for a row whose logits hold a NaN or +infinity.
  at::Tensor logprobs;  // [rows] float32
};

// logits: [rows, vocabulary] float32, which may be overwritten. A row's draw is a pure function of
// its logits, its options and keys[row] (int64). The kernel can be captured in a CUDA graph.
Samples Sample(const at::Tensor& logits, const at::Tensor& keys, const SamplingOptions& options);

struct TokenLogProbs {
  at::Tensor logprobs;     // [tokens] float32
  at::Tensor entropy;      // [tokens] float32
  at::Tensor grad_hidden;  // Row t is d logprobs[t] / d hidden[t]. Undefined unless asked for.
};

// The log-probs of targets: [tokens] int64 under hidden: [tokens, width] and the frozen output
// layer weight: [vocabulary, width], which is not quantised. It works through chunks of rows and
// never holds all the logits.
TokenLogProbs FusedLogProbs(const at::Tensor& hidden, const Matrix& weight,
                            const at::Tensor& targets, const LogitOptions& options, bool with_grad);

}  // namespace cohort::kernels
