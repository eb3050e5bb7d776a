#include "data/row_scan.h"

#include <algorithm>
#include <optional>
#include <set>
#include <thread>

#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Threads stay this close together, so that a Parquet file is decoded once, from start to end.
constexpr int64_t kMaxRowsApart = 48;
constexpr size_t kMostColumnNames = 100;

class Scanner {
 public:
  Scanner(const PromptSource& source, const ScanOptions& options)
      : source_(source),
        options_(options),
        is_sample_(options.sample > 0 && options.sample < source.size()) {}

  void Work() {
    while (const std::optional<int64_t> index = Claim()) {
      const int64_t row = is_sample_ ? source_.RowAt(*index) : *index;
      Record(*index, row, Examine(row));
    }
  }

  absl::StatusOr<RowScan> Finish() {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(fault_);
    std::ranges::sort(scan_.bad_rows, {}, &BadRow::row);
    return std::move(scan_);
  }

 private:
  bool MayClaim() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return claimed_.empty() || next_row_ - *claimed_.begin() < kMaxRowsApart;
  }

  std::optional<int64_t> Claim() {
    const bool cancelled = options_.cancelled && options_.cancelled();
    absl::MutexLock lock(&mutex_, absl::Condition(this, &Scanner::MayClaim));
    if (cancelled) fault_.Update(absl::CancelledError("stopped while reading the rows"));
    const int64_t end = is_sample_ ? options_.sample : source_.size();
    if (next_row_ == end || !fault_.ok()) return std::nullopt;
    claimed_.insert(next_row_);
    return next_row_++;
  }

  absl::StatusOr<v1::Prompt> Examine(int64_t row) const {
    absl::StatusOr<v1::Prompt> prompt =
        options_.decode_images ? source_.Get(row) : source_.Peek(row);
    if (!prompt.ok() || !options_.check) return prompt;
    const absl::Status status = options_.check(*prompt);
    if (!status.ok()) return InputError(status.message());
    return prompt;
  }

  void Record(int64_t index, int64_t row, const absl::StatusOr<v1::Prompt>& prompt) {
    absl::MutexLock lock(&mutex_);
    claimed_.erase(index);
    if (prompt.ok()) {
      scan_.AddGoodRow(source_, *prompt);
    } else if (absl::IsInvalidArgument(prompt.status())) {
      ++scan_.rows;
      const std::string place = source_.Locate(row) + ": ";
      scan_.bad_rows.push_back(
          {row, std::string(absl::StripPrefix(prompt.status().message(), place))});
    } else {
      fault_.Update(prompt.status());
    }
  }

  const PromptSource& source_;
  const ScanOptions& options_;
  const bool is_sample_;
  absl::Mutex mutex_;
  int64_t next_row_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<int64_t> claimed_ ABSL_GUARDED_BY(mutex_);
  RowScan scan_ ABSL_GUARDED_BY(mutex_);
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

void RowScan::AddGoodRow(const PromptSource& source, const v1::Prompt& prompt) {
  ++rows;
  layouts.insert(prompt.layout());
  for (const std::string& name : prompt.unread_columns()) {
    if (unread_columns.size() < kMostColumnNames) unread_columns.insert(name);
  }
  answer_marks.insert(prompt.answer_marks().begin(), prompt.answer_marks().end());
  int64_t tokens = prompt.token_ids_size();
  if (prompt.sequences().empty()) total_tokens += tokens;
  for (const v1::Sequence& sequence : prompt.sequences()) {
    tokens = std::max<int64_t>(tokens, sequence.token_ids_size());
    total_tokens += sequence.token_ids_size();
    targets += sequence.targets_size();
  }
  min_tokens = good_rows() == 1 ? tokens : std::min(min_tokens, tokens);
  max_tokens = std::max(max_tokens, tokens);
  images += prompt.images_size();
  int64_t image_tokens = 0;
  for (const v1::PromptImage& image : prompt.images()) {
    largest_image = std::max(largest_image, source.ImageTokens(image));
    image_tokens += source.ImageTokens(image);
  }
  most_image_tokens = std::max(most_image_tokens, image_tokens);
  total_image_tokens += image_tokens;
}

int ScanThreads() { return std::min(UsableCpus(), 16); }

absl::StatusOr<RowScan> ScanRows(const PromptSource& source, const ScanOptions& options) {
  Scanner scanner(source, options);
  {
    std::vector<std::jthread> helpers;
    for (int i = 1; i < options.threads; ++i) helpers.emplace_back([&] { scanner.Work(); });
    scanner.Work();
  }
  return scanner.Finish();
}

}  // namespace cohort
