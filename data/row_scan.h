#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/prompt_source.h"

namespace cohort {

struct BadRow {
  int64_t row;
  std::string reason;  // Without the row's place, which PromptSource::Locate gives.
};

// What a pass over a source's rows found. The counts are of the good rows.
struct RowScan {
  int64_t rows = 0;
  std::vector<BadRow> bad_rows;  // In order.
  int64_t images = 0;
  int64_t min_tokens = 0;
  int64_t max_tokens = 0;
  int64_t total_tokens = 0;
  int64_t targets = 0;  // Under sft, where the counts above include the answers.
  // In tokens: one image, one prompt's images, and all of them.
  int64_t largest_image = 0;
  int64_t most_image_tokens = 0;
  int64_t total_image_tokens = 0;
  // As in v1::Prompt, of any row.
  std::set<std::string> layouts, unread_columns;
  std::set<int32_t> answer_marks;

  void AddGoodRow(const PromptSource& source, const v1::Prompt& prompt);
  int64_t good_rows() const { return rows - std::ssize(bad_rows); }
};

struct ScanOptions {
  bool decode_images = false;
  int threads = 1;
  // A further test of each prompt, whose error makes it a bad row. Called on several threads.
  std::function<absl::Status(const v1::Prompt&)> check;
  // Reads only the first so many rows of the job's order. 0 reads all.
  int64_t sample = 0;
  std::function<bool()> cancelled;
};

// Enough for a mean.
inline constexpr int64_t kSampledRows = 256;

int ScanThreads();

// Stops at the first error that is not a bad row.
absl::StatusOr<RowScan> ScanRows(const PromptSource& source, const ScanOptions& options);

}  // namespace cohort
