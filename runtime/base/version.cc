#include "runtime/base/version.h"

#include "absl/strings/str_cat.h"

namespace cohort {

std::string_view Version() { return COHORT_VERSION; }

std::string CudaName(int version) { return absl::StrCat(version / 1000, ".", version % 1000 / 10); }

std::string NcclName(int version) {
  return absl::StrCat(version / 10000, ".", version % 10000 / 100, ".", version % 100);
}

}  // namespace cohort
