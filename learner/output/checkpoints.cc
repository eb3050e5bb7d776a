#include "learner/output/checkpoints.h"

#include <fcntl.h>

#include <algorithm>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "runtime/base/hash.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kStateFile = "state.json";
constexpr const char* kChecksumsFile = "checksums.txt";
constexpr const char* kFiles[] = {kAdapterFiles[0], kAdapterFiles[1], "optimizer.safetensors",
                                  kStateFile};
// The checkpoint that is being replaced by another of its step.
constexpr const char* kReplaced = ".replaced";
constexpr const char* kScratch = ".incomplete";

// Each block of 16 MiB seeds the next one's XXH3.
absl::StatusOr<std::string> ChecksumLine(const fs::path& path) {
  constexpr int64_t kBlock = 16 << 20;
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  uint64_t sum = 0;
  std::string block;
  for (int64_t offset = 0; offset < size; offset += kBlock) {
    block.resize(std::min(kBlock, size - offset));
    RETURN_IF_ERROR(file.ReadAt(offset, block));
    sum = Checksum(block.data(), block.size(), sum);
  }
  return absl::StrFormat("%016x  %s", sum, path.filename().string());
}

void Remove(const fs::path& path) {
  std::error_code ignored;
  fs::remove_all(path, ignored);
}

fs::path WithSuffix(fs::path path, const char* suffix) { return path += suffix; }

std::vector<fs::path> UsersFiles(const fs::path& checkpoint) {
  std::vector<fs::path> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(checkpoint, ignored)) {
    const std::string name = entry.path().filename();
    if (name != kChecksumsFile && std::ranges::count(kFiles, name) == 0) names.emplace_back(name);
  }
  return names;
}

// Removes a checkpoint that `successor` has replaced, and hands the user's files on.
absl::Status Retire(const fs::path& replaced, const fs::path& successor) {
  for (const fs::path& name : UsersFiles(replaced))
    RETURN_IF_ERROR(RenameDurably(replaced / name, successor / name));
  Remove(replaced);
  return absl::OkStatus();
}

}  // namespace

bool IsCheckpoint(const fs::path& folder) {
  return IsFile(folder / kStateFile) || IsFile(folder / kChecksumsFile);
}

absl::StatusOr<v1::CheckpointState> ReadCheckpoint(const fs::path& folder) {
  for (const char* name : {kStateFile, kChecksumsFile}) {
    if (!IsFile(folder / name)) return absl::DataLossError(absl::StrCat(name, " is missing"));
  }
  ASSIGN_OR_RETURN(const std::string json, ReadFile(folder / kStateFile));
  v1::CheckpointState state;
  const bool parsed = FromJson(json, state).ok();
  if (state.format_version() > kCheckpointFormat) {
    return InputError(folder.string(), " has format ", state.format_version(),
                      ", from a later release of Cohort. This one reads up to ", kCheckpointFormat,
                      ".");
  }
  ASSIGN_OR_RETURN(const std::string checksums, ReadFile(folder / kChecksumsFile));
  const std::set<std::string> lines = absl::StrSplit(checksums, '\n');
  for (const char* name : kFiles) {
    if (!IsFile(folder / name)) return absl::DataLossError(absl::StrCat(name, " is missing"));
    ASSIGN_OR_RETURN(const std::string line, ChecksumLine(folder / name));
    if (!lines.contains(line))
      return absl::DataLossError(absl::StrCat(name, " fails its checksum"));
  }
  if (!parsed) return absl::DataLossError(absl::StrCat(kStateFile, " cannot be read"));
  return state;
}

fs::path Checkpoints::PathOf(int step) const { return folder_ / absl::StrCat("step-", step); }

std::set<int> Checkpoints::Steps(absl::string_view suffix) const {
  std::set<int> steps;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, ignored)) {
    const std::string name = entry.path().filename();
    absl::string_view number = name;
    if (int step = 0; absl::ConsumePrefix(&number, "step-") &&
                      absl::ConsumeSuffix(&number, suffix) && absl::SimpleAtoi(number, &step) &&
                      number == absl::StrCat(step)) {
      steps.insert(step);
    }
  }
  return steps;
}

absl::StatusOr<std::optional<v1::CheckpointState>> Checkpoints::Recover(
    const std::function<void(const std::string&)>& warn) {
  Remove(folder_ / kScratch);
  for (const int step : Steps(kReplaced)) {
    const fs::path replaced = WithSuffix(PathOf(step), kReplaced);
    if (!IsFolder(PathOf(step))) RETURN_IF_ERROR(RenameDurably(replaced, PathOf(step)));
    RETURN_IF_ERROR(Retire(replaced, PathOf(step)));
  }
  const std::set<int> steps = Steps();
  for (const int step : std::views::reverse(steps)) {
    absl::StatusOr<v1::CheckpointState> state = ReadCheckpoint(PathOf(step));
    if (state.ok() && state->step() != step) {
      state = absl::DataLossError(absl::StrCat("it holds step ", state->step()));
    }
    if (!absl::IsDataLoss(state.status())) return state;
    fs::path aside = WithSuffix(PathOf(step), ".damaged");
    while (IsTaken(aside)) aside += ".again";
    warn(absl::StrCat("passing over the damaged checkpoint ", PathOf(step).string(), ": ",
                      state.status().message(), ". It is kept as ", aside.filename().string(),
                      "."));
    RETURN_IF_ERROR(RenameDurably(PathOf(step), aside));
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::CheckpointState>> Checkpoints::Newest(
    const std::function<void(const std::string&)>& warn) const {
  const std::set<int> steps = Steps();
  for (const int step : std::views::reverse(steps)) {
    absl::StatusOr<v1::CheckpointState> state = ReadCheckpoint(PathOf(step));
    if (state.ok() && state->step() != step) continue;
    if (!absl::IsDataLoss(state.status())) return state;
    warn(absl::StrCat("passing over the damaged checkpoint ", PathOf(step).string(), ": ",
                      state.status().message()));
  }
  return std::nullopt;
}

absl::Status Checkpoints::Save(v1::CheckpointState state,
                               const std::function<absl::Status(const fs::path&)>& write_tensors) {
  const fs::path scratch = folder_ / kScratch;
  const absl::Cleanup tidy = [&] { Remove(scratch); };
  RETURN_IF_ERROR(CreateFolders(scratch));
  RETURN_IF_ERROR(write_tensors(scratch));

  state.set_format_version(kCheckpointFormat);
  RETURN_IF_ERROR(WriteFileAtomically(scratch / kStateFile, ToJsonFile(state)));
  std::string checksums;
  for (const char* name : kFiles) {
    ASSIGN_OR_RETURN(const std::string line, ChecksumLine(scratch / name));
    absl::StrAppend(&checksums, line, "\n");
  }
  RETURN_IF_ERROR(WriteFileAtomically(scratch / kChecksumsFile, checksums));

  const fs::path target = PathOf(state.step());
  if (IsFolder(target)) RETURN_IF_ERROR(RenameDurably(target, WithSuffix(target, kReplaced)));
  RETURN_IF_ERROR(RenameDurably(scratch, target));
  return Retire(WithSuffix(target, kReplaced), target);
}

void Checkpoints::Prune(int limit, std::optional<int> best) const {
  const std::set<int> steps = Steps();
  int excess = limit > 0 ? static_cast<int>(steps.size()) - limit : 0;
  for (const int step : steps) {
    if (excess <= 0 || step == best || step == *steps.rbegin()) continue;
    --excess;
    if (!UsersFiles(PathOf(step)).empty()) continue;
    // Renamed first, so that a crash leaves no half of a checkpoint under its name.
    if (RenameDurably(PathOf(step), folder_ / kScratch).ok()) Remove(folder_ / kScratch);
  }
}

absl::Status Checkpoints::CopyAdapter(int step, const fs::path& to) const {
  RETURN_IF_ERROR(WithContext(ReadCheckpoint(PathOf(step)).status(), PathOf(step).string()));
  RETURN_IF_ERROR(CreateFolders(to));
  for (const char* name : kAdapterFiles) {
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(PathOf(step) / name, INT64_MAX));
    RETURN_IF_ERROR(WriteFileAtomically(to / name, bytes));
  }
  return absl::OkStatus();
}

}  // namespace cohort
