#include "learner/leader/row_validator.h"

#include "data/job_rows.h"
#include "learner/leader/prompt_loader.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

// So many take seconds to read.
constexpr int64_t kRowsWorthWaiting = 20'000;

}  // namespace

RowValidator::RowValidator(const Rows& rows, const v1::JobSpec& spec, const RewardServers& rewards,
                           const Reporter& reporter)
    : rows_(rows), skips_bad_rows_(SkipsBadRows(spec)), rewards_(rewards), reporter_(reporter) {
  if (skips_bad_rows_ && rows.held_out == nullptr) return;
  std::packaged_task<absl::Status(std::stop_token)> task(
      [this](const std::stop_token& stop) { return Catching([&] { return Run(stop); }); });
  result_ = task.get_future();
  thread_ = std::jthread(std::move(task));
}

bool RowValidator::ComparesAll() const {
  return rows_.held_out != nullptr && rows_.training.size() <= kRowsWorthWaiting;
}

std::vector<bool> RowValidator::RowsToRead(const std::stop_token& stop) const {
  const int64_t size = rows_.training.size();
  const bool all = rows_.end - rows_.begin >= 2 * size;
  std::vector<bool> read(size, all);
  for (int64_t at = rows_.begin; !all && at < rows_.end && !stop.stop_requested(); ++at) {
    read[rows_.training.RowAt(at)] = true;
  }
  return read;
}

absl::StatusOr<std::optional<v1::Prompt>> RowValidator::Examine(const PromptSource& source,
                                                                int64_t row, bool is_read) const {
  absl::StatusOr<v1::Prompt> prompt = source.PeekInPass(row);
  if (prompt.ok()) {
    const absl::Status status = rewards_.CheckRow(*prompt);
    if (status.ok()) return *std::move(prompt);
    prompt = WithContext(status, source.Locate(row));
  }
  // A fault of the disk is left to the run's own reading, since it may pass.
  if (!is_read || skips_bad_rows_ || !absl::IsInvalidArgument(prompt.status())) return std::nullopt;
  return BadRowError(prompt.status());
}

absl::Status RowValidator::Run(const std::stop_token& stop) {
  const int64_t held_out = rows_.held_out == nullptr ? 0 : rows_.held_out->size();
  for (int64_t row = 0; row < held_out && !stop.stop_requested(); ++row) {
    ASSIGN_OR_RETURN(const auto prompt, Examine(*rows_.held_out, row, /*is_read=*/true));
    if (prompt) overlap_.AddHeldOut(*prompt);
  }
  const std::vector<bool> read = RowsToRead(stop);
  for (int64_t row = 0; row < std::ssize(read) && !stop.stop_requested(); ++row) {
    if (!read[row] && !ComparesAll()) continue;
    ASSIGN_OR_RETURN(const auto prompt, Examine(rows_.training, row, read[row]));
    if (prompt) overlap_.AddTraining(*prompt);
  }
  return absl::OkStatus();
}

absl::Status RowValidator::Poll() {
  if (!result_.valid() || result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(result_.get());
  if (overlap_.count() > 0) reporter_.Warn(overlap_.Warning());
  return absl::OkStatus();
}

void RowValidator::Wait() const {
  while (reporter_.CheckStop().ok() &&
         result_.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
  }
}

absl::Status RowValidator::AwaitIfFew() {
  if (result_.valid() && rows_.training.size() <= kRowsWorthWaiting) Wait();
  return Poll();
}

absl::Status RowValidator::Finish() {
  if (!result_.valid()) return absl::OkStatus();
  if (ComparesAll()) Wait();
  thread_.request_stop();
  result_.wait();
  return Poll();
}

}  // namespace cohort
