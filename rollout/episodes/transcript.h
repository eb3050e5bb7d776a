#pragma once

#include <map>
#include <vector>

#include "cohort/v1/rollout.pb.h"
#include "data/prompt_builder.h"
#include "rollout/chat/turn.h"
#include "rollout/episodes/abridger.h"

namespace cohort {

// The messages as rewards and logs get them: without the images' files.
Json WithoutImageFiles(Json messages);

// An episode as a tree of tokens. Rendering a conversation again would not give the sampled ids
// back, so a chat that repeats an earlier answer goes on from that answer's own ids.
class Transcript {
 public:
  // What the model reads before a turn.
  struct Input {
    v1::Prompt path;
    int prompt_length = 0;  // The tokens before the first that was ever sampled.
    uint64_t key = 0;       // Of the chat.
  };

  // The first two must outlive the transcript. `columns` are the row's.
  Transcript(const PromptBuilder& builder, const Tokenizer& tokenizer, CallSyntax syntax,
             Json columns)
      : builder_(builder), tokenizer_(tokenizer), syntax_(syntax), columns_(std::move(columns)) {}

  // `only_grew` promises that the chat starts with the one that was read last.
  absl::StatusOr<Input> Read(const Chat& chat, bool only_grew = false);
  // The bytes of routing that it has already for an input with this path.
  size_t KnownRouting(const v1::Prompt& path) const;
  // Adds the tokens that were drawn after an input. There may be none. Their routing starts after
  // KnownRouting.
  void Record(const v1::Prompt& path, int prompt_length, const v1::Sample& drawn,
              std::span<const int32_t> versions);
  // Notes that the last of those ended this answer to the chat of `input`.
  void EndAnswer(const Input& input, const ChatAnswer& answer);

  // Lowers `length` to where all branches are like `path`, and none has a sampled token yet.
  void LimitToShared(const v1::Prompt& path, int& length) const;
  // Null before the first turn.
  const v1::Prompt* any_path() const {
    return branches_.empty() ? nullptr : &branches_[0].input.path;
  }
  // What follows the prompt in the branch of the last turn.
  std::vector<int32_t> LastCompletion() const;
  // Fills in the sample's tokens, and its branches from their token `shared` on. Unless
  // `routing_bytes` for a row is 0, it gives the routing of the shared rows, if it has them.
  void Export(int shared, size_t routing_bytes, v1::Sample& sample,
              std::string& shared_routing) const;

 private:
  struct Branch {
    Input input;
    std::vector<int32_t> targets, versions;
    std::vector<float> logprobs;
    std::string routing;  // Up to the row of its last target.
  };
  // Where an answer ends.
  struct AnswerEnd {
    size_t branch = 0;
    int end = 0;
    int prompt_length = 0;
    std::optional<int32_t> end_token;
  };

  // Brings the members that describe the last chat up to this one. Returns its key.
  uint64_t Index(const Chat& chat, bool only_grew);
  // The branch that this path goes on from, or their number.
  size_t BranchOf(const v1::Prompt& path) const;
  absl::StatusOr<Example> ExampleOf(const Chat& chat, Json messages) const;
  // What the model reads after the answer in message `index`, or all of it without `earlier`.
  absl::StatusOr<v1::Prompt> Following(Example example, int index, const AnswerEnd* earlier) const;
  absl::StatusOr<v1::Prompt> FollowingGemmaCalls(Example example, int index,
                                                 const AnswerEnd& earlier) const;

  const PromptBuilder& builder_;
  const Tokenizer& tokenizer_;
  const CallSyntax syntax_;
  const Json columns_;
  std::vector<Branch> branches_;
  size_t last_branch_ = 0;
  std::map<uint64_t, AnswerEnd> answers_;  // By the key of the chat with that answer.
  Abridger abridger_{builder_.template_may_count()};
  // Of the chat that was read last: its messages, its key before each and after all, and where it
  // has answers of its own.
  Json::array_t messages_;
  std::vector<uint64_t> keys_;
  std::vector<int> answered_;
};

}  // namespace cohort
