#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "job/memory/footprint.h"

// How one process of a job uses its memory. `check`, `doctor` and `train` all come here.
namespace cohort {

// What a CUDA context takes before any work.
inline constexpr int64_t kGpuContextBytes = int64_t{1} << 29;

// What a process takes of a GPU besides its tensors: the context, the libraries' code, the graphs'
// launch data and NCCL's buffers.
int64_t BytesBesideTensors(const ProcessKind& process, int shards = 1);

// A learner reads the sampler's products of a prompt only if it has at least this many tokens. The
// rows on either side of it then get a product each, which reads the weights once more.
int64_t ShortestKeptPrefix(const ProcessKind& process);

// The parts of a plan's bytes, by how jobs in one process add up.
struct MemoryParts {
  // Puts another job beside this one.
  void Add(const MemoryParts& other);
  double Total(bool in_turns) const;

  double own = 0;  // Adapters, the optimizer and prompts. Of each part below, all jobs use one.
  double weights = 0, image_features = 0;
  double learning = 0;
  double cache = 0, sampling = 0, graphs = 0;
};

struct MemoryPlan {
  // How many of the first layers a micro-batch computes twice.
  int RecomputedLayers(const ModelConfig& model, int64_t tokens) const;

  AdapterRoom room;
  int64_t image_feature_bytes = 0;
  // The KV cache is given up while the learner computes, and one stream serves both.
  bool takes_turns = false;

  int64_t micro_batch_tokens = 0;
  int64_t most_kept_tokens = 0;  // A larger micro-batch recomputes its activations,
  bool offloads = false;         // and with this keeps the layers' inputs in the host's memory.
  int64_t host_bytes = 0;        // For those.
  // The most tokens with which it can still keep those of the last layer, of the last two and so
  // on.
  std::vector<int64_t> partly_kept_tokens;

  // The size of the job's PromptCache. Without sites it has none.
  int64_t prompt_tokens = 0;
  int64_t prompt_sites = 0;

  int64_t decode_rows = 0;
  int64_t cache_pages = 0;
  bool fp8_cache = false;
  int64_t prefill_tokens = 0;
  int64_t graph_bytes = 0;
  int64_t state_slots = 0;  // For a recurrent model.

  int64_t tensor_bytes = 0;  // The most that all of it takes at once.

  MemoryParts parts;    // Of this job alone.
  bool joined = false;  // Another job loaded the weights, and the room is shaped for that one.
  int most_jobs = 1;
  // A CPU has room for the cache even while this job, or one before it, learns.
  bool keeps_cache = false;
};

// A process's jobs on one base model. The first leaves memory for the others, and the first that
// generates sizes the decode batch and the cache for all.
struct Sharing {
  int most_jobs = 1;
  std::vector<MemoryPlan> others;
};

class MemoryPlanner {
 public:
  // `job` has its defaults filled in. Without `trains`, as in `cohort eval`, no step is taken.
  // A job that samples nothing leaves a process's worker idle.
  MemoryPlanner(const ModelConfig& model, const v1::JobSpec& job, const v1::RowSizes& rows,
                const ProcessKind& process, const TeacherShape& teacher = {}, bool trains = true,
                Sharing sharing = {});

  const ProcessKind& process() const { return process_; }
  const Footprint& footprint() const { return footprint_; }
  // The least with which the process gets through the largest row, BytesBesideTensors included.
  int64_t LeastBytes() const;

  // The fastest sizes within `bytes`, which include BytesBesideTensors. If there are none, an input
  // error that gives the amounts and names the setting to change, or beside other jobs NoRoom.
  // Without `keeps_prompts` it leaves no room for a PromptCache.
  absl::StatusOr<MemoryPlan> Fit(int64_t bytes, bool keeps_prompts = true) const;

 private:
  MemoryPlan Least() const;
  MemoryParts Parts(const MemoryPlan& plan) const;
  double TensorBytes(const MemoryPlan& plan) const;
  // What a job like this one would add.
  double BytesToJoin() const;
  int64_t StateSlots(const MemoryPlan& plan) const;
  int64_t LargestMicroBatch(const MemoryPlan& plan) const;
  double GraphBytes(const MemoryPlan& plan) const;
  // Raises one size toward `wanted`, for at most `share` of the bytes that `budget` has left.
  void Grow(MemoryPlan& plan, int64_t MemoryPlan::* size, int64_t wanted, double budget,
            double share) const;
  void GrowMicroBatch(MemoryPlan& plan, double budget) const;
  std::vector<int64_t> PartlyKeptTokens(const MemoryPlan& plan) const;
  int64_t UsefulPromptSites() const;
  void GrowPromptCache(MemoryPlan& plan, double budget) const;
  void GrowAll(MemoryPlan& plan, double budget, int jobs) const;
  int64_t UsefulPages(int64_t rows, int64_t groups) const;
  absl::Status CheckFits(int64_t bytes) const;
  std::string Remedy(int64_t bytes) const;

  ModelConfig model_;
  v1::JobSpec job_;
  v1::RowSizes given_rows_, rows_;
  Sharing sharing_;
  std::optional<MemoryPlan> engine_;  // That of another job which generates.
  ProcessKind process_;
  TeacherShape teacher_;
  bool trains_;
  Footprint footprint_;
  int64_t longest_sample_;  // A prompt and a completion, in training.
  int64_t step_tokens_;     // No micro-batch is larger.
  int64_t longest_completion_;
  int64_t groups_;  // That can be under way at once.
};

}  // namespace cohort
