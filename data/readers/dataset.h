#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "data/readers/dataset_files.h"
#include "data/readers/row_reader.h"
#include "data/readers/source_file.h"

namespace cohort {

// The rows of some files of any formats, numbered through. Thread-safe.
class Dataset {
 public:
  struct Options {
    std::vector<std::string> paths;  // Files, folders and globs.
    SplitChoice split;
    std::vector<std::string> key_columns;     // A table's header has one of these.
    std::vector<std::string> answer_columns;  // See csv_reader.h.
    fs::path scratch_folder;                  // See columnar.h.
    PathPolicy policy;
  };

  static absl::StatusOr<Dataset> Open(const Options& options);

  int64_t size() const { return size_; }

  // See RowReader::Read.
  absl::StatusOr<Json> Read(int64_t row) const;
  absl::StatusOr<Json> ReadInPass(int64_t row) const;

  // Each file with a checksum. That of a text file covers all of it. Parquet and Arrow files share
  // 1 GiB of reading, and one that is larger than its share is sampled.
  absl::StatusOr<std::vector<std::pair<fs::path, uint64_t>>> Checksums() const;

  std::vector<fs::path> Files() const;
  const fs::path& FileOf(int64_t row) const { return PartOf(row).file.path(); }
  // As in "train.jsonl row 41 (line 42)".
  std::string Locate(int64_t row) const;

 private:
  struct Part {
    int64_t first_row;
    SourceFile file;
    std::unique_ptr<const RowReader> reader;
  };

  const Part& PartOf(int64_t row) const;

  std::vector<Part> parts_;
  int64_t size_ = 0;
};

}  // namespace cohort
