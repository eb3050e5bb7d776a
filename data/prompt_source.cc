#include "data/prompt_source.h"

#include <algorithm>
#include <optional>

#include "data/example.h"
#include "data/job_rows.h"
#include "data/prompt_builder.h"
#include "data/shuffle.h"
#include "runtime/base/status.h"

namespace cohort {

struct PromptSource::Parts {
  absl::StatusOr<v1::Prompt> Make(int64_t row, PromptBuilder::Images images,
                                  bool in_pass = false) const {
    absl::StatusOr<v1::Prompt> prompt = Catching([&]() -> absl::StatusOr<v1::Prompt> {
      ASSIGN_OR_RETURN(Json columns, in_pass ? dataset.ReadInPass(row) : dataset.Read(row));
      ASSIGN_OR_RETURN(const Example example, ParseExample(std::move(columns), layout));
      return builder.Build(example, dataset.FileOf(row).parent_path(), images);
    });
    if (!prompt.ok()) return WithContext(prompt.status(), dataset.Locate(row));
    prompt->set_row(row);
    return prompt;
  }

  Dataset dataset;
  RowLayout layout;
  PromptBuilder builder;
  int64_t size;
  std::optional<uint64_t> shuffle_seed;
  PromptBuilder::Images loading;
};

absl::StatusOr<std::unique_ptr<PromptSource>> PromptSource::Open(const v1::JobSpec& spec,
                                                                 Split split,
                                                                 const fs::path& model_folder,
                                                                 const PathPolicy& policy,
                                                                 std::time_t now) {
  const bool held_out = split == Split::kEval;
  const v1::EvalSpec& eval = spec.eval();
  ASSIGN_OR_RETURN(Dataset dataset, OpenRows(spec, held_out, policy));
  RowLayout layout = LayoutOf(spec);
  int64_t size = dataset.size();
  if (held_out && eval.max_rows() > 0) size = std::min<int64_t>(size, eval.max_rows());

  int max_completion_length = held_out && eval.max_completion_length() > 0
                                  ? eval.max_completion_length()
                                  : spec.max_completion_length();
  // Under sft, only held-out rows that have rewards are sampled from.
  if (layout.has_answers && (!held_out || spec.rewards().empty())) max_completion_length = 0;
  ASSIGN_OR_RETURN(PromptBuilder builder,
                   PromptBuilder::Create(spec, max_completion_length, model_folder, policy, now));
  layout.takes_images = builder.takes_images();
  layout.has_chat_template = builder.has_chat_template();
  std::optional<uint64_t> shuffle_seed;
  if (!held_out && (spec.shuffle_dataset() || !spec.has_shuffle_dataset()))
    shuffle_seed = spec.seed();
  // A file that was written wrong stops the job where it is decoded. To skip it, it must be found
  // here.
  const auto loading =
      SkipsBadRows(spec) ? PromptBuilder::Images::kLoad : PromptBuilder::Images::kTrust;
  return std::unique_ptr<PromptSource>(new PromptSource(std::make_unique<Parts>(Parts{
      std::move(dataset), std::move(layout), std::move(builder), size, shuffle_seed, loading})));
}

PromptSource::PromptSource(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}

PromptSource::~PromptSource() = default;

int64_t PromptSource::size() const { return parts_->size; }

absl::StatusOr<v1::Prompt> PromptSource::Get(int64_t row) const {
  return parts_->Make(row, parts_->loading);
}

absl::StatusOr<v1::Prompt> PromptSource::Peek(int64_t row) const {
  return parts_->Make(row, PromptBuilder::Images::kMeasure);
}

absl::StatusOr<v1::Prompt> PromptSource::PeekInPass(int64_t row) const {
  return parts_->Make(row, PromptBuilder::Images::kMeasure, /*in_pass=*/true);
}

absl::StatusOr<std::vector<std::pair<fs::path, uint64_t>>> PromptSource::Checksums() const {
  return parts_->dataset.Checksums();
}

int64_t PromptSource::RowAt(int64_t position) const {
  const int64_t index = position % size();
  if (!parts_->shuffle_seed) return index;
  const int64_t epoch = position / size();
  return Permute(index, size(), RandomKey(*parts_->shuffle_seed, Stream::kShuffle, epoch));
}

int64_t PromptSource::ImageTokens(const v1::PromptImage& image) const {
  return parts_->builder.Tokens(image);
}

int64_t PromptSource::MostImageTokens() const { return parts_->builder.MostImageTokens(); }

std::string PromptSource::Locate(int64_t row) const { return parts_->dataset.Locate(row); }

}  // namespace cohort
