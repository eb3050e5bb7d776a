#include "data/prompt_source.h"

#include <algorithm>
#include <optional>

#include "data/example.h"
#include "data/job_rows.h"
#include "data/shuffle.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<v1::Prompt> PromptSource::Make(int64_t row, Images images, bool in_pass) const {
  absl::StatusOr<v1::Prompt> prompt = Catching([&]() -> absl::StatusOr<v1::Prompt> {
    ASSIGN_OR_RETURN(Json columns, in_pass ? dataset_.ReadInPass(row) : dataset_.Read(row));
    ASSIGN_OR_RETURN(const Example example, ParseExample(std::move(columns), layout_));
    return builder_.Build(example, dataset_.FileOf(row).parent_path(), images);
  });
  if (!prompt.ok()) return WithContext(prompt.status(), dataset_.Locate(row));
  prompt->set_row(row);
  return prompt;
}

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
  std::unique_ptr<PromptSource> source(new PromptSource(std::move(dataset), std::move(builder)));
  source->layout_ = std::move(layout);
  source->size_ = size;
  if (!held_out && (spec.shuffle_dataset() || !spec.has_shuffle_dataset()))
    source->shuffle_seed_ = spec.seed();
  // A file that was written wrong stops the job where it is decoded. To skip it, it must be found
  // here.
  if (SkipsBadRows(spec)) source->loading_ = Images::kLoad;
  return source;
}

int64_t PromptSource::RowAt(int64_t position) const {
  const int64_t index = position % size();
  if (!shuffle_seed_) return index;
  const int64_t epoch = position / size();
  return Permute(index, size(), RandomKey(*shuffle_seed_, Stream::kShuffle, epoch));
}

}  // namespace cohort
