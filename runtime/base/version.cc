#include "runtime/base/version.h"

namespace cohort {

std::string_view Version() { return COHORT_VERSION; }

}  // namespace cohort
