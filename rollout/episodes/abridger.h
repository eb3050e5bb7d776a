#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "cohort/v1/prompt.pb.h"
#include "runtime/base/json.h"

namespace cohort {

// Renders what follows the last answer of an episode's chat without the turns in its middle, so
// that a turn's cost does not grow with those before it. A template that may count turns gets
// them all. Another may remember one, so the result is checked, and after one difference every chat
// is rendered whole:
//  - against that with one more turn, always;
//  - against the whole chat's, for the first turns of each kind and whenever the chat has doubled.
class Abridger {
 public:
  // Gives what follows message `answer`, or for -1 all.
  using Render = std::function<absl::StatusOr<v1::Prompt>(Json messages, int answer)>;

  explicit Abridger(bool may_count = false) : is_sound_(!may_count) {}

  // `answers` has the indexes of the messages that were sampled, in order.
  absl::StatusOr<v1::Prompt> Following(const Json& messages, std::span<const int> answers,
                                       const Render& render);

 private:
  bool is_sound_;
  size_t checked_messages_ = 0;
  std::map<std::string, int> turns_of_kind_;
};

}  // namespace cohort
