#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "data/readers/dataset.h"

namespace cohort {

// A checksum of the image files that the rows name, in any column. It goes by the cells alone, so
// that it stays the same whatever a release makes of the rows. At most 100,000 rows are looked at,
// evenly spaced. Their files share 1 GiB of reading, as Parquet files do.
absl::StatusOr<uint64_t> NamedImagesChecksum(const Dataset& dataset, const PathPolicy& policy,
                                             const std::function<bool()>& cancelled);

}  // namespace cohort
