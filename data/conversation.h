#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/cells.h"
#include "data/messages.h"

namespace cohort {

// A prompt's messages, whichever way their text and images were written.
class Conversation {
 public:
  // Takes a list of messages, or a string as one user message.
  static absl::StatusOr<Conversation> Parse(Json prompt);

  // A system message of this conversation's own stays first. The earlier one must have no other.
  absl::Status Prepend(Conversation earlier);
  void Append(Conversation later);
  // Drops the first messages if they say `prompt` again, as preference rows' answers do.
  bool DropRepeated(const Conversation& prompt);
  // Makes an answer of each assistant message that says something, unless it is masked.
  // Among examples, only one that is marked to be trained on.
  void MarkAnswers(bool are_examples = false);
  // Drops what follows the last answer.
  void EndAtLastAnswer();
  // Turns ms-swift's <img>PATH</img> into images.
  void ReadImageTags();
  // Gives the row's images, in order, to the <image> marks and to the typed parts that have no
  // source of their own. Images beyond their number go first, before the first user message's text.
  absl::Status PlaceImages(std::vector<Json> images);
  // Does nothing if the text is empty or there is a system message already.
  void AddSystemPrompt(const std::string& text);
  // Removes the last message and returns its text.
  std::string PopText();

  // These three give indexes. The last are those marked to be trained on that are no assistant's.
  std::vector<int> Answers() const;
  std::vector<int> Masked() const;
  std::vector<int> Forced() const;
  std::string LastRole() const { return turns_.empty() ? "" : turns_.back().role; }
  bool HasImages() const;
  bool IsRespelt() const;
  // The index of the first message with this role, or -1.
  int Find(const std::string& role) const;
  // Whether there is nothing for the model to answer, before the last answer if there is one.
  bool IsEmpty() const;

  // The messages as in Example, with the images appended to `images`.
  Json ToMessages(std::vector<Json>& images) &&;

 private:
  using Part = Message::Part;
  struct Turn : Message {
    bool is_answer = false;
  };

  static void SplitAtMarks(Turn& turn);
  std::vector<int> Where(bool (*holds)(const Turn&)) const;

  std::vector<Turn> turns_;
};

}  // namespace cohort
