#include "data/readers/dataset.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "data/readers/columnar.h"
#include "data/readers/csv_reader.h"
#include "data/readers/json_reader.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

absl::StatusOr<std::unique_ptr<RowReader>> OpenText(SourceFile source,
                                                    const Dataset::Options& options) {
  const std::string extension = Extension(source.path());
  ASSIGN_OR_RETURN(TextFile file, TextFile::Open(std::move(source)));
  ASSIGN_OR_RETURN(const std::string units, file.ReadUnits(0, 1 << 16));
  const absl::string_view head = absl::StripLeadingAsciiWhitespace(units);
  const bool named_table = extension == ".csv" || extension == ".tsv";
  const bool named_json = extension == ".json" || extension == ".jsonl" || extension == ".ndjson";
  // An empty file has no header, and no rows in either format.
  if (named_json || head.empty() || head[0] == '{' || (head[0] == '[' && !named_table)) {
    return OpenJson(std::move(file));
  }
  return OpenCsv(std::move(file), options.key_columns, options.answer_columns);
}

absl::StatusOr<std::unique_ptr<RowReader>> OpenReader(SourceFile file,
                                                      const Dataset::Options& options,
                                                      std::unique_ptr<ColumnarReaders>& columnar) {
  ASSIGN_OR_RETURN(const std::string head, file.Read(0, 8));
  const bool is_parquet = head.starts_with("PAR1");
  const bool is_arrow = head.starts_with("ARROW1") || head.starts_with("\xFF\xFF\xFF\xFF");
  const bool is_compressed = head.starts_with("\x1F\x8B") || head.starts_with("\x28\xB5\x2F\xFD");
  if ((is_parquet || is_arrow || is_compressed) && columnar == nullptr) {
    ASSIGN_OR_RETURN(columnar, ColumnarReaders::Load(options.scratch_folder));
  }
  if (is_parquet) return columnar->ReadParquet(std::move(file));
  if (is_arrow) return columnar->ReadArrow(std::move(file));
  if (is_compressed) {
    ASSIGN_OR_RETURN(file, columnar->Unpack(file));
  }
  if (absl::AsciiStrToLower(file.path().extension().native()) == ".parquet" &&
      !head.starts_with("version ")) {
    return InputError("it does not begin as a Parquet file does");
  }
  return OpenText(std::move(file), options);
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Open(const Options& options) {
  std::vector<fs::path> left_out;
  ASSIGN_OR_RETURN(const std::vector<fs::path> paths,
                   ListDatasetFiles(options.paths, options.split, options.policy, &left_out));
  if (!left_out.empty()) {
    LogInfo("leaving out ", left_out[0].string(),
            left_out.size() > 1 ? " and " + Counted(std::ssize(left_out) - 1, "other file") : "",
            ", as the datasets library would. A list of files or a glob reads any.");
  }
  std::unique_ptr<ColumnarReaders> columnar;
  Dataset dataset;
  for (const fs::path& path : paths) {
    ASSIGN_OR_RETURN(SourceFile file, SourceFile::Examine(path));
    absl::StatusOr<std::unique_ptr<RowReader>> reader = OpenReader(file, options, columnar);
    if (!reader.ok()) return WithContext(reader.status(), path.string());
    const int64_t rows = (*reader)->size();
    dataset.parts_.push_back({dataset.size_, std::move(file), *std::move(reader)});
    dataset.size_ += rows;
  }
  return dataset;
}

const Dataset::Part& Dataset::PartOf(int64_t row) const {
  COHORT_CHECK(row >= 0 && row < size_);
  return *--std::ranges::upper_bound(parts_, row, {}, &Part::first_row);
}

absl::StatusOr<Json> Dataset::Read(int64_t row) const {
  const Part& part = PartOf(row);
  return part.reader->Read(row - part.first_row);
}

absl::StatusOr<Json> Dataset::ReadInPass(int64_t row) const {
  const Part& part = PartOf(row);
  return part.reader->ReadInPass(row - part.first_row);
}

absl::StatusOr<std::vector<std::pair<fs::path, uint64_t>>> Dataset::Checksums() const {
  constexpr int64_t kMostBytes = int64_t{1} << 30;
  std::vector<std::pair<fs::path, uint64_t>> sums;
  for (const Part& part : parts_) {
    std::optional<uint64_t> sum = part.reader->checksum();
    if (!sum) {
      ASSIGN_OR_RETURN(sum, part.file.SampledChecksum(kMostBytes / std::ssize(parts_)));
    }
    sums.emplace_back(part.file.path(), *sum);
  }
  return sums;
}

std::vector<fs::path> Dataset::Files() const {
  std::vector<fs::path> files;
  for (const Part& part : parts_) files.push_back(part.file.path());
  return files;
}

std::string Dataset::Locate(int64_t row) const {
  const Part& part = PartOf(row);
  std::string place = absl::StrCat(part.file.path().string(), " row ", row);
  if (const std::optional<int64_t> line = part.reader->Line(row - part.first_row)) {
    absl::StrAppend(&place, " (line ", *line, ")");
  } else if (part.first_row > 0) {
    absl::StrAppend(&place, " (this file's row ", row - part.first_row, ")");
  }
  return place;
}

}  // namespace cohort
