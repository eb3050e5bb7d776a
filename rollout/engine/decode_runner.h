#pragma once

#include <map>
#include <memory>
#include <span>
#include <tuple>

#include "cohort/v1/rollout.pb.h"
#include "rollout/engine/kv_cache.h"

namespace cohort {

// Runs decode steps, from token ids to sampled ids. On a GPU a whole step is one CUDA graph,
// captured at the first use of each padded shape. Several steps are queued at once: the host knows
// all that they need except their tokens, which stay on the device.
class DecodeRunner {
 public:
  // A sample as it stands before the first step.
  struct Row {
    int32_t token = 0;
    int64_t position = 0;
    uint64_t random_key = 0;  // The sample's. Each token's is derived from it.
    int generated = 0;
    int turn_start = 0;  // Draws are counted from here.
    int limit = 0;       // On `generated`.
    const v1::Sampling* sampling = nullptr;
    bool starts_group = false;
    int prefix_length = 0;
    std::span<const int32_t> prefix_pages, own_pages;
    int prefix_state = 0, state = 0;
    int adapter = 0;  // Its number in the table.
  };

  struct Result {
    at::Tensor tokens, logprobs;
    at::Tensor routing;  // Only for a mixture of experts.
  };

  // The arguments must outlive the runner. A capture takes up to `graph_bytes`. `pad` is for tests
  // of the padded shapes on a CPU.
  DecodeRunner(const Model& model, const AdapterTable& adapters, const KvCache& cache,
               int64_t graph_bytes, bool pad = false);
  ~DecodeRunner();

  // Waits for the device once. The result is on the CPU, as [steps, at least as many rows as were
  // given]. What a row gets after its last token means nothing. `only` is null, or the adapter
  // of all rows, which then takes its own products in place of the table.
  Result Run(std::span<const Row> rows, int steps, const AdapterWeights* only);

  // Graphs hold the addresses of the cache and of `only`, so this must follow a change of either.
  void ForgetGraphs();

 private:
  struct Shape {
    int rows, prefix_pages, own_pages, group_size;
    bool narrows;  // Only a split vocabulary takes other ops for top_k and top_p.
    const AdapterWeights* only;
    auto operator<=>(const Shape&) const = default;
  };
  struct Inputs;
  struct Step;
  struct GraphPool;

  Step& StepFor(std::span<const Row> rows, const AdapterWeights* only);
  Result Compute(const Step& step) const;
  Result Launch(Step& step);
  void Capture(Step& step);

  const Model& model_;
  const AdapterTable& adapters_;
  const KvCache& cache_;
  const int64_t graph_bytes_;
  const bool use_graphs_;
  const bool pad_;
  std::unique_ptr<GraphPool> pool_;
  std::map<Shape, std::unique_ptr<Step>> steps_;
};

}  // namespace cohort
