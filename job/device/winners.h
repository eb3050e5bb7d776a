#pragma once

#include <google/protobuf/map.h>

#include <optional>
#include <string>

namespace cohort {

// Which kernel won each contest on each kind of card, as in
// "NVIDIA H100 80GB HBM3: attention in training": "cuDNN". A checkpoint keeps them.
using KernelWinners = google::protobuf::Map<std::string, std::string>;

// What this machine has found out about its cards, in the user's cache folder. Each release has
// its own entries. Where the folder cannot be written, nothing is remembered.
std::optional<std::string> RecallOfCard(const std::string& question);
void RememberOfCard(const std::string& question, const std::string& answer);
std::string CardMemoryFolder();

}  // namespace cohort
