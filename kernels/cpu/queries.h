#pragma once

#include <vector>

#include "kernels/cpu/key_blocks.h"
#include "kernels/cpu/scores.h"

namespace cohort::kernels::cpu {

// Attention's forward pass for some tokens and one KV head, with a running softmax. Its memory does
// not grow with the keys.
class Queries {
 public:
  // The calling thread's, emptied for so many tokens.
  static Queries& Begin(const HeadShape& shape, int tokens);

  // `heads` are the token's that share the KV head. They see no key past `position`.
  void Add(Row heads, int position);
  int size() const { return static_cast<int>(positions_.size()); }

  void Attend(const KeyRun& run);
  // Writes a token's heads, and their log-sum-exps if `lse` is given.
  void Write(int token, Row heads, float* lse = nullptr, int64_t lse_stride = 0) const;

 private:
  void AttendTile(const KeyBlock& block, const QueryTile& tile);

  HeadShape shape_ = {};
  std::vector<int> positions_;
  std::vector<ScoreLoops::Running> running_;
  Rows queries_;
  float* sums_ = nullptr;
  Panels keys_, values_;
  Buffer<float> queries_buffer_, sums_buffer_, scores_, weights_;
};

}  // namespace cohort::kernels::cpu
