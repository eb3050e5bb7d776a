#pragma once

#include <map>
#include <vector>

#include "cohort/v1/rollout.pb.h"
#include "data/prompt_builder.h"

namespace cohort {

// What a model is asked. An image is a part of a message, with its file as a data URI in `image`.
struct Chat {
  Json messages = Json::array();
  Json tools;  // Null for the job's.
};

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

  // `builder` must outlive the transcript. `columns` are the row's.
  Transcript(const PromptBuilder& builder, Json columns)
      : builder_(builder), columns_(std::move(columns)) {}

  absl::StatusOr<Input> Read(const Chat& chat) const;
  // Adds a turn, whose tokens were read as `answer`. It may have none.
  void Record(Input input, const v1::Sample& drawn, std::span<const int32_t> versions,
              const Json& answer, bool ended);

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
  struct Turn {
    size_t branch = 0;
    int end = 0;
    int prompt_length = 0;
    bool ended = false;
  };

  const PromptBuilder& builder_;
  const Json columns_;
  std::vector<Branch> branches_;
  size_t last_branch_ = 0;
  std::map<uint64_t, Turn> turns_;  // By the key of the chat with that answer.
};

}  // namespace cohort
