#include "data/survey.h"

#include <algorithm>
#include <optional>
#include <set>
#include <thread>

#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// Threads stay this close together, so that a Parquet file is decoded once, from start to end.
constexpr int64_t kMaxRowsApart = 48;

class Surveyor {
 public:
  Surveyor(const PromptSource& source, const SurveyOptions& options)
      : source_(source), options_(options) {}

  void Work() {
    while (const std::optional<int64_t> row = Claim()) Record(*row, Examine(*row));
  }

  absl::StatusOr<Survey> Finish() {
    absl::MutexLock lock(&mutex_);
    RETURN_IF_ERROR(fault_);
    std::ranges::sort(survey_.bad_rows, {}, &BadRow::row);
    return std::move(survey_);
  }

 private:
  bool MayClaim() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return claimed_.empty() || next_row_ - *claimed_.begin() < kMaxRowsApart;
  }

  std::optional<int64_t> Claim() {
    absl::MutexLock lock(&mutex_, absl::Condition(this, &Surveyor::MayClaim));
    if (next_row_ == source_.size() || !fault_.ok()) return std::nullopt;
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

  void Record(int64_t row, const absl::StatusOr<v1::Prompt>& prompt) {
    absl::MutexLock lock(&mutex_);
    claimed_.erase(row);
    ++survey_.rows;
    if (prompt.ok()) {
      const int64_t tokens = prompt->token_ids_size();
      survey_.min_tokens = survey_.good_rows() == 1 ? tokens : std::min(survey_.min_tokens, tokens);
      survey_.max_tokens = std::max(survey_.max_tokens, tokens);
      survey_.total_tokens += tokens;
      survey_.images += prompt->images_size();
    } else if (absl::IsInvalidArgument(prompt.status())) {
      const std::string place = source_.Locate(row) + ": ";
      survey_.bad_rows.push_back(
          {row, std::string(absl::StripPrefix(prompt.status().message(), place))});
    } else {
      fault_.Update(prompt.status());
    }
  }

  const PromptSource& source_;
  const SurveyOptions& options_;
  absl::Mutex mutex_;
  int64_t next_row_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<int64_t> claimed_ ABSL_GUARDED_BY(mutex_);
  Survey survey_ ABSL_GUARDED_BY(mutex_);
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<Survey> SurveyRows(const PromptSource& source, const SurveyOptions& options) {
  Surveyor surveyor(source, options);
  {
    std::vector<std::jthread> helpers;
    for (int i = 1; i < options.threads; ++i) helpers.emplace_back([&] { surveyor.Work(); });
    surveyor.Work();
  }
  return surveyor.Finish();
}

}  // namespace cohort
