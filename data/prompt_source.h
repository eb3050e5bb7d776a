#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "data/prompt_builder.h"
#include "data/readers/dataset.h"
#include "runtime/base/path_policy.h"

namespace cohort {

// A job's training or held-out rows, as prompts for its model. Rows are read on demand, so memory
// does not depend on their size. Thread-safe.
class PromptSource {
 public:
  enum class Split { kTrain, kEval };

  // Indexes the files, and loads the folder's config, tokenizer and chat template. A dataset
  // without rows is an error. `policy` applies to every file that a glob, a folder or a row names.
  // A template that shows the date shows that of `now`.
  static absl::StatusOr<std::unique_ptr<PromptSource>> Open(
      const v1::JobSpec& spec, Split split, const std::filesystem::path& model_folder,
      const PathPolicy& policy, std::time_t now = std::time(nullptr));

  // At least 1. Bad rows count, and eval.max_rows applies.
  int64_t size() const { return size_; }

  // kInvalidArgument is a bad row, and its message names the file, the row and the reason. Any
  // other error is a fault. Each image is decoded once, to be sure that a worker can decode it,
  // which takes milliseconds: call this ahead of need.
  absl::StatusOr<v1::Prompt> Get(int64_t row) const { return Make(row, loading_); }

  // As Get, but reads only the images' headers and leaves their `data` empty. It finds an image
  // that is cut short, though not damage inside one.
  absl::StatusOr<v1::Prompt> Peek(int64_t row) const { return Make(row, Images::kMeasure); }

  // As Peek, for one thread's pass in the rows' order, beside other reading.
  absl::StatusOr<v1::Prompt> PeekInPass(int64_t row) const {
    return Make(row, Images::kMeasure, /*in_pass=*/true);
  }

  const Dataset& dataset() const { return dataset_; }

  // The row at a position of the job's order. Positions run on through the epochs, and each epoch
  // has every row once. Held-out rows are never shuffled.
  int64_t RowAt(int64_t position) const;

  int64_t ImageTokens(const v1::PromptImage& image) const { return builder_.Tokens(image); }
  // No image can have more. 0 for a model that takes none.
  int64_t MostImageTokens() const { return builder_.MostImageTokens(); }

  // Where a row is, for messages: "train.jsonl row 41 (line 42)".
  std::string Locate(int64_t row) const { return dataset_.Locate(row); }

 private:
  using Images = PromptBuilder::Images;

  PromptSource(Dataset dataset, PromptBuilder builder)
      : dataset_(std::move(dataset)), builder_(std::move(builder)) {}

  absl::StatusOr<v1::Prompt> Make(int64_t row, Images images, bool in_pass = false) const;

  const Dataset dataset_;
  const PromptBuilder builder_;
  RowLayout layout_;
  bool is_plain_ = false;  // The job's text prompts are tokenized as they are.
  int64_t size_ = 0;
  std::optional<uint64_t> shuffle_seed_;
  Images loading_ = Images::kTrust;
};

}  // namespace cohort
