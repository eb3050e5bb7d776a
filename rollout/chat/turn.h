#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cohort/v1/rollout.pb.h"
#include "runtime/base/json.h"
#include "text/answer.h"

// One turn of a chat, as `chat`, `serve` and episodes all take it.
namespace cohort {

struct Model;

// What a model is asked. An image is a part of a message, with its file as a data URI in `image`.
struct Chat {
  Json messages = Json::array();
  Json tools;               // Null for the job's.
  Json template_arguments;  // Null, or those that go before the job's and the row's.
};

// What is unset is as in the job.
struct ChatRequest {
  Chat chat;
  std::optional<std::string> text;  // In place of the chat, and with no template.
  int max_tokens = 0;               // 0 is all the room that is left.
  std::optional<double> temperature, top_p;
  std::optional<int> top_k;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop_strings;
  bool needs_call = false;
  std::string function;  // If it is not empty, the only one that may be called.
  bool one_call = false;
};

struct ChatAnswer : ModelAnswer {
  std::string whole;  // With all its marks, and any stop string.
  bool truncated = false;
  std::optional<int32_t> end_token;
  int prompt_tokens = 0;
  int completion_tokens = 0;
};

// Whether the request has more text than so many tokens can spell. Tokenizing a text takes some
// thirty times its size in memory.
bool SurelyExceeds(const ChatRequest& request, int64_t tokens);
bool SurelyExceeds(int64_t bytes, int64_t tokens);

class Turn {
 public:
  // Samples at most so many tokens after an input.
  using Draw = std::function<absl::StatusOr<v1::Sample>(
      const v1::Prompt&, int max_tokens, const std::vector<std::string>& stop_strings)>;

  // `tools` are those of the request or the job. The arguments must outlive the turn.
  Turn(const Model& model, CallSyntax syntax, const Json& tools, const ChatRequest& request,
       const v1::Prompt& input);

  // Draws once. If that lacks a call that the request needs, it keeps only the thought, writes the
  // beginning of a call after it, and draws the rest of that call.
  absl::StatusOr<ChatAnswer> Take(int max_tokens, const Draw& draw) const;
  // What is certain of the answer after its first tokens. With tools nothing is, since a call can
  // be told from text only at the end.
  ModelAnswer Settled(std::span<const int32_t> tokens) const;

  // The last of the input's text.
  const std::string& lead_in() const { return lead_in_; }

 private:
  bool HasEndToken(std::span<const int32_t> tokens) const;
  std::string TextOf(std::span<const int32_t> tokens) const;
  ModelAnswer Read(absl::string_view text, bool ended) const;
  ChatAnswer Answer(std::span<const int32_t> tokens, bool truncated) const;
  absl::StatusOr<std::vector<int32_t>> BeginCall(std::span<const int32_t> tokens) const;

  const Model& model_;
  const CallSyntax syntax_;
  const Json& tools_;
  const ChatRequest& request_;
  const v1::Prompt& input_;
  std::string lead_in_;
  const ThoughtMarks* opened_ = nullptr;
};

// One so low that the logits would overflow takes the likeliest token, as 0 does.
inline double UsableTemperature(double temperature) { return temperature < 1e-4 ? 0 : temperature; }

}  // namespace cohort
