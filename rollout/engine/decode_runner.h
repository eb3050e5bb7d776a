#pragma once

#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "cohort/v1/rollout.pb.h"
#include "model/policy/model.h"

namespace cohort {

// Runs one decode step, from token ids to sampled ids. On a GPU the whole step is one CUDA graph,
// captured at the first use of each padded shape.
class DecodeRunner {
 public:
  struct Row {
    int32_t token = 0;
    int64_t position = 0;
    uint64_t random_key = 0;
    bool starts_group = false;
    int prefix_length = 0;
    int own_length = 0;  // With this row.
    std::span<const int32_t> prefix_pages, own_pages;
  };

  // The arguments must outlive the runner. `pad` is for tests of the padded shapes on a CPU.
  DecodeRunner(const Model& model, const AdapterWeights& adapter,
               std::span<const kernels::KvPages> cache, int max_rows, bool pad = false);
  ~DecodeRunner();

  // The result is on the CPU, has at least as many rows as were given, and holds until the next
  // call.
  const kernels::Samples& Run(std::span<const Row> rows, const v1::Sampling& sampling);

 private:
  struct Shape {
    int rows, prefix_pages, own_pages, group_size;
    auto operator<=>(const Shape&) const = default;
  };
  struct Step;
  struct GraphPool;

  std::unique_ptr<Step> NewStep(const Shape& shape, const v1::Sampling& sampling) const;
  void Fill(Step& step, std::span<const Row> rows) const;
  void Compute(Step& step) const;
  void Capture(Step& step);

  const Model& model_;
  const AdapterWeights& adapter_;
  const std::span<const kernels::KvPages> cache_;
  const bool use_graphs_;
  const bool pad_;
  // All graphs write here. In their pool, each larger batch would leave its own logits behind.
  at::Tensor graph_logits_;
  std::unique_ptr<GraphPool> pool_;
  std::map<std::tuple<Shape, double, double, int>, std::unique_ptr<Step>> steps_;
};

// Where a sequence with these pages caches its token `index`.
inline int64_t SlotOf(std::span<const int32_t> pages, int index) {
  return int64_t{pages[index / kernels::kPageTokens]} * kernels::kPageTokens +
         index % kernels::kPageTokens;
}

}  // namespace cohort
