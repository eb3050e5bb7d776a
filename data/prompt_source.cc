#include "data/prompt_source.h"

#include <algorithm>
#include <optional>

#include "data/example.h"
#include "data/job_rows.h"
#include "data/shuffle.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// So many take less than a second to read.
constexpr int64_t kRowsThatDecide = 20'000;
// Rows that are all written as messages need no decision, and may be large.
constexpr int64_t kRowsToFindText = 64;

// Whether the rows' text prompts are user messages. Empty if they seem to have none.
std::optional<bool> AreChats(const Dataset& rows, const RowLayout& layout) {
  std::optional<bool> are_chats;
  for (int64_t row = 0; row < std::min(rows.size(), are_chats ? kRowsThatDecide : kRowsToFindText);
       ++row) {
    const absl::StatusOr<Example> example = Catching([&]() -> absl::StatusOr<Example> {
      ASSIGN_OR_RETURN(Json columns, rows.ReadInPass(row));
      return ParseExample(std::move(columns), layout);
    });
    if (!example.ok()) continue;
    if (example->is_made_chat) return true;
    if (!example->text.empty()) are_chats = false;
  }
  return are_chats;
}

}  // namespace

absl::StatusOr<v1::Prompt> PromptSource::Make(int64_t row, Images images, bool in_pass) const {
  absl::StatusOr<v1::Prompt> prompt = Catching([&]() -> absl::StatusOr<v1::Prompt> {
    ASSIGN_OR_RETURN(Json columns, in_pass ? dataset_.ReadInPass(row) : dataset_.Read(row));
    ASSIGN_OR_RETURN(const Example example, ParseExample(std::move(columns), layout_));
    if (example.is_made_chat && is_plain_) {
      return InputError(
          "its system message, history, tools or image make the row a chat, but the job's first "
          "training rows are plain text. Write the prompts as messages, or set "
          "dataset.prompt_template.");
    }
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
  layout.wants_roles &= !held_out;
  std::optional<bool> are_chats;
  if (layout.has_chat_template && !layout.is_chat && layout.system_prompt.empty()) {
    // The training rows need not be on a machine that only evaluates.
    const absl::StatusOr<Dataset> training =
        held_out ? OpenRows(spec, false, policy) : absl::NotFoundError("");
    are_chats = AreChats(training.ok() ? *training : dataset, layout);
    layout.is_chat = layout.follows_rows = are_chats.value_or(false);
  }
  std::unique_ptr<PromptSource> source(new PromptSource(std::move(dataset), std::move(builder)));
  source->layout_ = std::move(layout);
  source->is_plain_ = are_chats == false;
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
