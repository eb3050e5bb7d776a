#include "data/row_sizes.h"

#include <algorithm>

#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

// So many take seconds to read.
constexpr int64_t kFewRows = 20'000;

void Widen(int64_t prompt, int64_t image, int64_t images, v1::RowSizes& sizes) {
  sizes.set_longest_prompt(std::max<int64_t>(sizes.longest_prompt(), prompt));
  sizes.set_largest_image(std::max<int64_t>(sizes.largest_image(), image));
  sizes.set_most_image_tokens(std::max<int64_t>(sizes.most_image_tokens(), images));
}

}  // namespace

void CoverRows(const RowScan& scan, v1::RowSizes& sizes) {
  if (scan.good_rows() == 0) return;
  Widen(scan.max_tokens, scan.largest_image, scan.most_image_tokens, sizes);
  if (sizes.mean_prompt() > 0) return;
  sizes.mutable_answer_marks()->Add(scan.answer_marks.begin(), scan.answer_marks.end());
  const auto rows = static_cast<double>(scan.good_rows());
  sizes.set_mean_prompt(static_cast<double>(scan.total_tokens) / rows);
  sizes.set_mean_targets(static_cast<double>(scan.targets) / rows);
  sizes.set_mean_image_tokens(static_cast<double>(scan.total_image_tokens) / rows);
}

void CoverPromptLimit(const PromptSource& source, const v1::JobSpec& spec, v1::RowSizes& sizes) {
  const int64_t limit = spec.max_prompt_length();
  const int64_t image = std::min(limit, source.MostImageTokens());
  Widen(limit, image, image > 0 ? limit : 0, sizes);
}

bool LimitStandsForRows(const PromptSource& source, const v1::JobSpec& spec) {
  return source.size() > kFewRows && spec.max_prompt_length() > 0;
}

absl::Status CoverAllRows(const PromptSource& source, const v1::JobSpec& spec,
                          const std::function<bool()>& cancelled,
                          const std::function<void(const std::string&)>& announce,
                          v1::RowSizes& sizes) {
  ScanOptions options = {.threads = ScanThreads(), .cancelled = cancelled};
  if (LimitStandsForRows(source, spec)) {
    CoverPromptLimit(source, spec, sizes);
    options.sample = kSampledRows;
  } else if (source.size() > kFewRows) {
    announce(absl::StrCat("measuring ", Counted(source.size(), "row"),
                          " to plan the GPU's memory. With max_prompt_length this is skipped."));
  }
  ASSIGN_OR_RETURN(const RowScan scan, ScanRows(source, options));
  CoverRows(scan, sizes);
  return absl::OkStatus();
}

}  // namespace cohort
