#include "columnar/parquet_reader.h"

#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/util/byte_size.h>
#include <parquet/arrow/reader.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "columnar/arrow_rows.h"
#include "columnar/batch_spill.h"
#include "runtime/base/json.h"

namespace cohort {
namespace {

// Rows are decoded in batches of about this size. A group's stored size can be far below its
// decoded size, hence the bound on rows.
constexpr int64_t kBatchBytes = 128 << 10;
constexpr int64_t kMaxBatchRows = 32;
// What the cursor keeps, for threads that ask for rows nearly in order.
constexpr int64_t kRecentRows = 96;
constexpr int64_t kRecentBytes = 128 << 20;

// Whether to unpack a group instead of decoding this much for nothing. The datasets library writes
// images in groups of 100 rows, and those are left in place.
bool TooFarToSkip(int64_t rows, int64_t bytes) {
  return rows > 4096 || bytes > (64 << 20) || (rows > 128 && bytes > (2 << 20));
}

struct RowGroup {
  const SourceFile* file;
  std::shared_ptr<parquet::FileMetaData> footer;
  int index;
  int64_t first_row;  // In the file.
  int64_t rows;
  int64_t row_bytes;  // The mean, as stored but not compressed.
};

struct Batch {
  const RowGroup* group;
  int64_t first_row;  // In the group.
  std::shared_ptr<arrow::RecordBatch> rows;

  int64_t end_row() const { return first_row + rows->num_rows(); }
  int64_t bytes() const { return arrow::util::TotalBufferSize(*rows); }
};

std::unique_ptr<parquet::ParquetFileReader> OpenFile(
    const SourceFile& file, std::shared_ptr<parquet::FileMetaData> footer) {
  // The system's allocator gives large blocks back at once; Arrow's own keeps them.
  arrow::MemoryPool* const pool = arrow::system_memory_pool();
  parquet::ReaderProperties properties(pool);
  properties.enable_buffered_stream();  // Otherwise each column of a group is read whole.
  properties.set_buffer_size(64 << 10);
  return parquet::ParquetFileReader::Open(OrThrow(arrow::io::ReadableFile::Open(file.path(), pool)),
                                          properties, std::move(footer));
}

// One pass over a row group.
class GroupStream {
 public:
  explicit GroupStream(const RowGroup& group) : group_(group) {
    parquet::ArrowReaderProperties properties(/*use_threads=*/false);
    properties.set_pre_buffer(false);
    properties.set_batch_size(std::clamp<int64_t>(kBatchBytes / group.row_bytes, 1, kMaxBatchRows));
    file_ = OrThrow(parquet::arrow::FileReader::Make(
        arrow::system_memory_pool(), OpenFile(*group.file, group.footer), properties));
    batches_ = OrThrow(file_->GetRecordBatchReader({group.index}));
  }

  Batch Next() {
    Batch batch = {&group_, next_row_, OrThrow(batches_->Next())};
    if (batch.rows == nullptr || batch.rows->num_rows() == 0) {
      throw std::runtime_error("a row group ends early");
    }
    next_row_ = batch.end_row();
    return batch;
  }

  const RowGroup& group() const { return group_; }
  int64_t next_row() const { return next_row_; }

 private:
  const RowGroup& group_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::unique_ptr<arrow::RecordBatchReader> batches_;
  int64_t next_row_ = 0;
};

}  // namespace

class ParquetCursor {
 public:
  // One that only skips forwards, however far.
  ParquetCursor() = default;
  explicit ParquetCursor(fs::path scratch_folder)
      : scratch_folder_(std::move(scratch_folder)), for_pass_(std::make_unique<ParquetCursor>()) {}

  ParquetCursor& for_pass() { return *for_pass_; }

  // The batch that holds a row of the group.
  absl::StatusOr<Batch> Find(const RowGroup& group, int64_t row) {
    absl::ReleasableMutexLock lock(&mutex_);
    if (!unpacked_.contains(&group)) {
      RETURN_IF_ERROR(group.file->Open().status());
      if (std::optional<Batch> batch = Stream(group, row)) return *std::move(batch);
      RETURN_IF_ERROR(Unpack(group));
    }
    const Unpacked unpacked =
        *--std::ranges::upper_bound(unpacked_[&group], row, {}, &Unpacked::first_row);
    const BatchSpill& spill = *spill_;
    lock.Release();
    ASSIGN_OR_RETURN(std::shared_ptr<arrow::RecordBatch> rows, spill.Read(unpacked.place));
    return Batch{&group, unpacked.first_row, std::move(rows)};
  }

 private:
  struct Unpacked {
    int64_t first_row;
    BatchSpill::Place place;
  };

  // Empty if the row is too far from both the cursor and the start of its group.
  std::optional<Batch> Stream(const RowGroup& group, int64_t row)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (auto it = recent_.rbegin(); it != recent_.rend(); ++it) {
      if (it->group == &group && it->first_row <= row && row < it->end_row()) return *it;
    }
    // Held here meanwhile, so that a stream that throws is not used again.
    std::unique_ptr<GroupStream> stream = std::move(stream_);
    if (stream && (&stream->group() != &group || stream->next_row() > row)) stream.reset();
    const int64_t distance = row - (stream ? stream->next_row() : 0);
    const auto too_far = [&](int64_t bytes) { return for_pass_ && TooFarToSkip(distance, bytes); };
    if (too_far(distance * group.row_bytes)) return std::nullopt;
    if (!stream) stream = std::make_unique<GroupStream>(group);
    for (int64_t skipped_bytes = 0; !too_far(skipped_bytes);) {
      Batch batch = stream->Next();
      Remember(batch);
      if (row < batch.end_row()) {
        stream_ = std::move(stream);
        return batch;
      }
      skipped_bytes += batch.bytes();
    }
    return std::nullopt;
  }

  void Remember(const Batch& batch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    recent_.push_back(batch);
    recent_bytes_ += batch.bytes();
    recent_rows_ += batch.rows->num_rows();
    while (recent_rows_ > kRecentRows || recent_bytes_ > kRecentBytes) {
      recent_rows_ -= recent_.front().rows->num_rows();
      recent_bytes_ -= recent_.front().bytes();
      recent_.pop_front();
    }
  }

  absl::Status Unpack(const RowGroup& group) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!spill_) {
      ASSIGN_OR_RETURN(spill_, BatchSpill::Create(scratch_folder_));
    }
    std::vector<Unpacked> places;
    for (GroupStream stream(group); stream.next_row() < group.rows;) {
      const Batch batch = stream.Next();
      ASSIGN_OR_RETURN(const BatchSpill::Place place, spill_->Append(*batch.rows));
      places.push_back({batch.first_row, place});
    }
    unpacked_[&group] = std::move(places);
    return absl::OkStatus();
  }

  const fs::path scratch_folder_;
  const std::unique_ptr<ParquetCursor> for_pass_;
  absl::Mutex mutex_;
  std::unique_ptr<GroupStream> stream_ ABSL_GUARDED_BY(mutex_);
  std::deque<Batch> recent_ ABSL_GUARDED_BY(mutex_);
  int64_t recent_rows_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t recent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<BatchSpill> spill_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<const RowGroup*, std::vector<Unpacked>> unpacked_ ABSL_GUARDED_BY(mutex_);
};

namespace {

class ParquetReader : public RowReader {
 public:
  ParquetReader(SourceFile file, std::shared_ptr<ParquetCursor> cursor)
      : file_(std::move(file)), cursor_(std::move(cursor)) {
    const std::shared_ptr<parquet::FileMetaData> footer = OpenFile(file_, nullptr)->metadata();
    for (int index = 0; index < footer->num_row_groups(); ++index) {
      const std::unique_ptr<parquet::RowGroupMetaData> group = footer->RowGroup(index);
      const int64_t rows = group->num_rows();
      if (rows <= 0) continue;
      if (rows > int64_t{1} << 32) throw std::runtime_error("a row group has too many rows");
      const int64_t row_bytes =
          std::clamp<int64_t>(group->total_byte_size() / rows, 1, kMaxRowBytes);
      groups_.push_back({&file_, footer, index, size_, rows, row_bytes});
      size_ += rows;
    }
  }

  int64_t size() const override { return size_; }

  absl::StatusOr<Json> Read(int64_t row) const override { return ReadWith(*cursor_, row); }
  absl::StatusOr<Json> ReadInPass(int64_t row) const override {
    return ReadWith(cursor_->for_pass(), row);
  }

 private:
  absl::StatusOr<Json> ReadWith(ParquetCursor& cursor, int64_t row) const {
    const RowGroup& group = *--std::ranges::upper_bound(groups_, row, {}, &RowGroup::first_row);
    row -= group.first_row;
    return CatchingDamage("Parquet", [&]() -> absl::StatusOr<Json> {
      ASSIGN_OR_RETURN(const Batch batch, cursor.Find(group, row));
      return RowToJson(*batch.rows, row - batch.first_row);
    });
  }

  const SourceFile file_;
  const std::shared_ptr<ParquetCursor> cursor_;
  std::vector<RowGroup> groups_;
  int64_t size_ = 0;
};

}  // namespace

std::shared_ptr<ParquetCursor> MakeParquetCursor(fs::path scratch_folder) {
  return std::make_shared<ParquetCursor>(std::move(scratch_folder));
}

absl::StatusOr<std::unique_ptr<RowReader>> OpenParquet(SourceFile file,
                                                       std::shared_ptr<ParquetCursor> cursor) {
  return CatchingDamage("Parquet", [&]() -> absl::StatusOr<std::unique_ptr<RowReader>> {
    return std::make_unique<ParquetReader>(std::move(file), std::move(cursor));
  });
}

}  // namespace cohort
