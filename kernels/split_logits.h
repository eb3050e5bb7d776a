#pragma once

#include "kernels/logits.h"
#include "runtime/comm/shard_group.h"

// kernels/logits.h for an output layer whose ids are split over shards. They exchange a few numbers
// for each row, and never logits. Every shard gets the same result.
namespace cohort::kernels {

struct SplitVocabulary {
  const ShardGroup& shards;
  int64_t first = 0;  // This shard's first id.
  int64_t size = 0;   // Of the whole vocabulary.
};

// `logits` and options.banned have this shard's ids. It draws what Sample draws from all the
// logits. Without `narrows`, which costs six more exchanges, top_k and top_p are not read.
Samples SampleSplit(const at::Tensor& logits, const at::Tensor& keys,
                    const SamplingOptions& options, const SplitVocabulary& vocabulary,
                    bool narrows);

// `weight` and options.banned have this shard's ids, and `targets` any.
TokenLogProbs SplitLogProbs(const at::Tensor& hidden, const Matrix& weight,
                            const at::Tensor& targets, const LogitOptions& options, bool with_grad,
                            const SplitVocabulary& vocabulary);

}  // namespace cohort::kernels
