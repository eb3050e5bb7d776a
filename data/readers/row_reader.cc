#include "data/readers/row_reader.h"

#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {

absl::StatusOr<Json> RowReader::ReadInPass(int64_t row) const { return Read(row); }

absl::Status CheckRowSize(int64_t bytes) {
  if (bytes <= kMaxRowBytes) return absl::OkStatus();
  return InputError("the row has ", HumanBytes(bytes), ", over the limit of ",
                    HumanBytes(kMaxRowBytes));
}

}  // namespace cohort
