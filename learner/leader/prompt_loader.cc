#include "learner/leader/prompt_loader.h"

#include "data/job_rows.h"
#include "data/row_sizes.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr size_t kMostNamed = 10;
constexpr int kRowsForAThread = 32;
constexpr int64_t kFewestAhead = 8;
constexpr int64_t kMostBytesReadAhead = 256 << 20;

}  // namespace

absl::Status BadRowError(const absl::Status& reason) {
  return InputError(
      reason.message(),
      "\n`cohort check` lists all bad rows, and dataset.on_bad_row: skip passes over them.");
}

PromptLoader::PromptLoader(const PromptSource& source, const v1::JobSpec& spec,
                           const RewardServers& rewards, const Reporter& reporter)
    : source_(source),
      spec_(spec),
      rewards_(rewards),
      reporter_(reporter),
      readers_(
          std::clamp(spec.prompts_per_step() / kRowsForAThread, HelperThreads(), UsableCpus())) {}

void PromptLoader::Seek(int64_t position, int64_t end) {
  peeked_.clear();
  reading_.clear();
  position_ = position;
  end_ = end;
  bad_in_a_row_ = 0;
  ReadAhead();
}

absl::StatusOr<v1::Prompt> PromptLoader::Prepare(int64_t row) const {
  ASSIGN_OR_RETURN(v1::Prompt prompt, source_.Get(row));
  RETURN_IF_ERROR(WithContext(rewards_.CheckRow(prompt), source_.Locate(row)));
  return prompt;
}

absl::StatusOr<RowScan> PromptLoader::ScanFirstStep() const {
  RowScan scan;
  // So many positions hold a step's rows, if any row is good.
  const int64_t end = std::min(end_, source_.size() * spec_.prompts_per_step());
  for (int64_t position = 0; position < end && scan.rows < spec_.prompts_per_step(); ++position) {
    RETURN_IF_ERROR(reporter_.CheckStop());
    const absl::StatusOr<v1::Prompt> prompt = Prepare(source_.RowAt(position));
    if (prompt.ok()) scan.AddGoodRow(source_, *prompt);
    if (!absl::IsInvalidArgument(prompt.status())) RETURN_IF_ERROR(prompt.status());
  }
  return scan;
}

void PromptLoader::ReadAhead() {
  const int64_t room = largest_bytes_ == 0 ? 0 : kMostBytesReadAhead / largest_bytes_;
  const int64_t stop = std::min(
      end_, position_ + std::max(std::min<int64_t>(spec_.prompts_per_step(), room), kFewestAhead));
  for (int64_t next = position_ + std::ssize(reading_); next < stop; ++next) {
    reading_.push_back(readers_.Run([this, row = source_.RowAt(next)] {
      return Catching([&]() -> absl::StatusOr<v1::Prompt> {
        if (closing_) return absl::CancelledError();
        return Prepare(row);
      });
    }));
  }
}

absl::StatusOr<std::optional<PromptLoader::Item>> PromptLoader::Read() {
  while (position_ < end_) {
    absl::StatusOr<v1::Prompt> prompt = reading_.front().get();
    reading_.pop_front();
    const int64_t position = position_++;
    if (prompt.ok()) largest_bytes_ = std::max<int64_t>(largest_bytes_, prompt->ByteSizeLong());
    ReadAhead();
    if (prompt.ok()) {
      bad_in_a_row_ = 0;
      return Item{position, *std::move(prompt)};
    }
    if (!absl::IsInvalidArgument(prompt.status())) return prompt.status();
    const absl::string_view reason = prompt.status().message();
    if (!SkipsBadRows(spec_)) return BadRowError(prompt.status());
    if (++bad_in_a_row_ >= source_.size() && position_ % source_.size() == 0) {
      return InputError("no row is usable. The last: ", reason);
    }
    if (named_.size() < kMostNamed && named_.insert(source_.RowAt(position)).second) {
      reporter_.Warn(
          absl::StrCat("skipping ", reason,
                       named_.size() < kMostNamed ? "" : " (`cohort check` lists the rest)"));
    }
    RETURN_IF_ERROR(reporter_.CheckStop());
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<PromptLoader::Item>> PromptLoader::Next() {
  if (peeked_.empty()) return Read();
  Item item = std::move(peeked_.front());
  peeked_.pop_front();
  return item;
}

absl::Status PromptLoader::Measure(bool gpu, v1::RowSizes& sizes) {
  while (std::ssize(peeked_) < spec_.prompts_per_step()) {
    RETURN_IF_ERROR(reporter_.CheckStop());
    ASSIGN_OR_RETURN(std::optional<Item> item, Read());
    if (!item) break;
    peeked_.push_back(*std::move(item));
  }
  if (gpu) {
    const auto announce = [this](const std::string& line) { reporter_.Phase(line); };
    return CoverAllRows(source_, spec_, reporter_.control().stop_requested, announce, sizes);
  }
  ASSIGN_OR_RETURN(const RowScan first, ScanFirstStep());
  CoverRows(first, sizes);
  return absl::OkStatus();
}

}  // namespace cohort
