#include "data/readers/columnar.h"

#include <dlfcn.h>

#include "runtime/base/status.h"

namespace cohort {
namespace {

absl::StatusOr<const ColumnarEntries*> LoadColumnar() {
  void* const library = ::dlopen("libcohort_columnar.so", RTLD_NOW);
  if (library == nullptr) {
    return InputError("Parquet, Arrow and compressed files need the pyarrow that Cohort's ",
                      "requirements/runtime.txt names (", ::dlerror(), ")");
  }
  return static_cast<const ColumnarEntries*>(::dlsym(library, "cohort_columnar"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ColumnarReaders>> ColumnarReaders::Load(
    const fs::path& scratch_folder) {
  ASSIGN_OR_RETURN(const ColumnarEntries* const entries, LoadColumnar());
  return entries->new_readers(scratch_folder);
}

absl::StatusOr<std::string> ArrowVersion() {
  ASSIGN_OR_RETURN(const ColumnarEntries* const entries, LoadColumnar());
  return entries->arrow_version();
}

}  // namespace cohort
