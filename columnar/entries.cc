#include <arrow/config.h>

#include "columnar/arrow_reader.h"
#include "columnar/parquet_reader.h"
#include "columnar/unpacker.h"
#include "data/readers/columnar.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

class Readers final : public ColumnarReaders {
 public:
  explicit Readers(const fs::path& scratch_folder)
      : cursor_(MakeParquetCursor(scratch_folder)), unpacker_(scratch_folder) {}

  absl::StatusOr<std::unique_ptr<RowReader>> ReadParquet(SourceFile file) override {
    return OpenParquet(std::move(file), cursor_);
  }

  absl::StatusOr<std::unique_ptr<RowReader>> ReadArrow(SourceFile file) override {
    return OpenArrow(std::move(file));
  }

  absl::StatusOr<SourceFile> Unpack(SourceFile file) override {
    return Catching([&] { return unpacker_.Unpack(file); });
  }

 private:
  const std::shared_ptr<ParquetCursor> cursor_;
  Unpacker unpacker_;
};

}  // namespace

extern "C" const ColumnarEntries cohort_columnar = {
    [](const fs::path& scratch_folder) -> std::unique_ptr<ColumnarReaders> {
      return std::make_unique<Readers>(scratch_folder);
    },
    [] { return arrow::GetBuildInfo().version_string; }};

}  // namespace cohort
