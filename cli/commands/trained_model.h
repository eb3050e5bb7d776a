#pragma once

#include "cli/command.h"
#include "rollout/chat/chat_model.h"
#include "services/node/process.h"

namespace cohort {

// The flags with which `chat` and `serve` load a run's adapter.
class TrainedModel {
 public:
  void AddFlags(Command& command);
  // The result lives as long as this.
  absl::StatusOr<ChatModel*> Load(const std::function<bool()>& cancelled);
  // The last part of the run's path.
  std::string name() const;

 private:
  std::filesystem::path run_;
  std::string base_;
  std::string dtype_ = "auto";
  bool allow_other_base_ = false;
  int max_context_ = 8192;
  ProcessOptions options_;
  std::unique_ptr<Process> process_;
  std::unique_ptr<ChatModel> model_;
};

}  // namespace cohort
