#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/base/json.h"

namespace cohort {

inline const std::string& StringOf(const Json& value) {
  return value.get_ref<const std::string&>();
}

// A prompt's messages, whichever way their text and images were written.
class Conversation {
 public:
  // Takes a list of messages, or a string as one user message.
  static absl::StatusOr<Conversation> Parse(Json prompt);

  // A system message of this conversation's own stays first, in place of the earlier one's.
  void Prepend(Conversation earlier);
  void Append(Conversation later);
  // Makes an answer of each assistant message that says something, unless it has ms-swift's
  // `loss: false` or OpenAI's `weight: 0`.
  void MarkAnswers();
  // Drops what follows the last answer. Returns the indexes of the answers.
  std::vector<int> EndAtLastAnswer();
  // Turns ms-swift's <img>PATH</img> into images.
  void ReadImageTags();
  // Gives the row's images, in order, to the <image> marks and to the typed parts that have no
  // source of their own. Images beyond their number go first, before the first user message's text.
  absl::Status PlaceImages(std::vector<Json> images);
  // Does nothing if the text is empty or there is a system message already.
  void AddSystemPrompt(const std::string& text);
  // Removes the last message and returns its text.
  std::string PopText();

  std::string LastRole() const { return turns_.empty() ? "" : turns_.back().role; }
  bool HasImages() const;
  // Whether there is nothing for the model to answer, before the last answer if it ends with one.
  bool IsEmpty() const;

  // The messages as in Example, with the images appended to `images`.
  Json ToMessages(std::vector<Json>& images) &&;

 private:
  struct Part {
    std::string text;
    bool is_image = false;
    Json image;  // Null until the part has a source.
  };
  struct Turn {
    std::string role;
    std::vector<Part> parts;
    Json other_fields = Json::object();  // Such as tool_calls.
    bool is_answer = false;

    bool IsBlank() const;
  };

  static absl::StatusOr<Turn> ParseTurn(Json message);
  static absl::StatusOr<Part> ParsePart(Json part);
  static void SplitAtMarks(Turn& turn);

  std::vector<Turn> turns_;
};

}  // namespace cohort
