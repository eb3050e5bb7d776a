#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/job.pb.h"
#include "cohort/v1/prompt.pb.h"
#include "data/answer_tokens.h"
#include "data/example.h"
#include "model/config/vision_family.h"
#include "runtime/base/path_policy.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"
#include "text/tool_calls.h"

namespace cohort {

// Four times the text that fills the longest context.
inline constexpr int64_t kMaxPromptBytes = 16 << 20;

// Turns examples into the tokens and images that one model reads. Thread-safe.
class PromptBuilder {
 public:
  enum class Images {
    kLoad,     // Reads each image, and makes sure that it decodes.
    kTrust,    // The same, but takes a file's own checksums as the proof.
    kMeasure,  // Reads only headers, and leaves PromptImage.data empty.
  };

  static absl::StatusOr<PromptBuilder> Create(const v1::JobSpec& spec, int max_completion_length,
                                              const std::filesystem::path& model_folder,
                                              PathPolicy policy, std::time_t now);

  // Image paths start at `folder`. kInvalidArgument is the example's fault.
  absl::StatusOr<v1::Prompt> Build(const Example& example, const std::filesystem::path& folder,
                                   Images images) const;

  // An earlier answer of an episode, whose own tokens the caller has.
  struct Answered {
    int message = 0;
    bool ended = false;  // With an end token, which stands for the template's.
  };
  // What the model reads of an episode's chat before its next turn: all of it, or what follows an
  // answer. The example's images are those of that part. Only the ids and the images are set.
  absl::StatusOr<v1::Prompt> BuildTurn(const Example& example, std::optional<Answered> after) const;

  CallSyntax call_syntax() const {
    return template_.ok() ? SyntaxOf(*template_) : CallSyntax::kNone;
  }
  bool template_may_count() const { return !template_.ok() || template_->MayCount(); }
  bool has_chat_template() const { return !absl::IsNotFound(template_.status()); }
  bool takes_images() const { return vision_ != nullptr; }
  int64_t Tokens(const v1::PromptImage& image) const;
  int64_t MostImageTokens() const { return vision_ ? vision_->MostTokens(pixel_limits_) : 0; }

 private:
  // An example's prompt, with a divider in the control tokens that it only spells.
  struct Rendered {
    std::optional<ChatView> view;  // Of a chat.
    Json messages;
    std::string divider, text;
    std::vector<int32_t> ids;
  };

  PromptBuilder() = default;

  // Adds the example's images, if `ids` has a placeholder for each.
  absl::Status AddImages(const Example& example, const std::vector<int32_t>& ids,
                         const std::filesystem::path& folder, Images images,
                         v1::Prompt& prompt) const;
  // Adds `ids`, with each placeholder repeated for its image.
  void AddTokens(const std::vector<int32_t>& ids, v1::Prompt& prompt) const;
  // It takes messages that went through MessagesAsText.
  absl::StatusOr<ChatView> ViewOf(const Example& example, const Json& messages,
                                  const std::string& divider) const;
  absl::Status AddSequences(const Example& example, Rendered rendered, v1::Prompt& prompt) const;
  absl::Status AddSequence(const AnsweredTokens& tokens, v1::Prompt& prompt) const;
  // Whether it closes a thought with what is a control token to this tokenizer.
  bool HasControlMarks(absl::string_view text) const;
  bool IsPlaceholder(int32_t id) const { return vision_ && id == vision_->ids().image; }
  // A plain text has no divider.
  absl::StatusOr<std::vector<int32_t>> Encode(const std::string& text,
                                              const std::string& divider) const;
  absl::Status CheckText(absl::string_view text) const;
  // `room` is for a completion. `what` has these tokens, and the prompt's images.
  absl::Status CheckLength(const char* what, const std::vector<int32_t>& ids,
                           const v1::Prompt& prompt, int room) const;

  std::shared_ptr<const Tokenizer> tokenizer_;
  absl::StatusOr<ChatTemplate> template_;  // Its error matters only to chat rows.
  TemplateHabits habits_;
  std::string template_name_;
  Json template_arguments_;
  Json tools_;  // The job's schemas, which take the place of a row's. Null if it has none.
  std::shared_ptr<const VisionFamily> vision_;
  PixelLimits pixel_limits_;
  std::vector<std::string> reserved_tokens_;  // The placeholders for images and videos.
  // What a template writes for an image, and what the processor makes of that. Empty if it stays.
  std::pair<std::string, std::string> image_text_;
  std::vector<int32_t> end_ids_;
  std::vector<int32_t> mark_ids_;  // Those, and the tags of thoughts and calls.
  bool answers_only_ = true;
  PathPolicy policy_;
  std::time_t now_ = 0;
  int vocab_size_ = 0;
  int context_length_ = 0;
  int max_prompt_length_ = 0;
  int max_completion_length_ = 0;
};

}  // namespace cohort
