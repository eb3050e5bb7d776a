#include "columnar/arrow_reader.h"

#include <arrow/io/file.h>
#include <arrow/ipc/message.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>

#include <algorithm>
#include <vector>

#include "columnar/arrow_rows.h"
#include "runtime/base/json.h"

namespace cohort {
namespace {

// Gives Arrow's stream reader only the messages at some offsets. Their bodies are views of a
// mapping, so only the pages of the values that are used are read, and they are let go with it.
class ChosenMessages : public arrow::ipc::MessageReader {
 public:
  ChosenMessages(std::shared_ptr<arrow::io::RandomAccessFile> file, std::vector<int64_t> offsets)
      : file_(std::move(file)), offsets_(std::move(offsets)) {}

  arrow::Result<std::unique_ptr<arrow::ipc::Message>> ReadNextMessage() override {
    if (next_ == offsets_.size()) return nullptr;
    ARROW_RETURN_NOT_OK(file_->Seek(offsets_[next_++]));
    return arrow::ipc::ReadMessage(file_.get());
  }

 private:
  const std::shared_ptr<arrow::io::RandomAccessFile> file_;
  const std::vector<int64_t> offsets_;
  size_t next_ = 0;
};

class ArrowReader : public RowReader {
 public:
  explicit ArrowReader(SourceFile file) : file_(std::move(file)) {}

  void Index(int64_t start) {
    for (int64_t offset = start;;) {
      const std::shared_ptr<arrow::io::RandomAccessFile> mapping = Map();
      OrThrow(mapping->Seek(offset));
      const auto message = OrThrow(arrow::ipc::ReadMessage(mapping.get()));
      if (message == nullptr) return;
      if (message->type() == arrow::ipc::MessageType::RECORD_BATCH) {
        const std::shared_ptr<arrow::RecordBatch> batch = ReadBatch(offset);
        OrThrow(batch->ValidateFull());
        batches_.push_back({size_, offset});
        size_ += batch->num_rows();
      } else {
        preamble_.push_back(offset);
      }
      offset = OrThrow(mapping->Tell());
    }
  }

  int64_t size() const override { return size_; }

  absl::StatusOr<Json> Read(int64_t row) const override {
    RETURN_IF_ERROR(file_.Open().status());
    const Batch& batch = *--std::ranges::upper_bound(batches_, row, {}, &Batch::first_row);
    return CatchingDamage(
        "Arrow", [&] { return RowToJson(*ReadBatch(batch.offset), row - batch.first_row); });
  }

 private:
  struct Batch {
    int64_t first_row;
    int64_t offset;
  };

  std::shared_ptr<arrow::io::RandomAccessFile> Map() const {
    return OrThrow(arrow::io::MemoryMappedFile::Open(file_.path(), arrow::io::FileMode::READ));
  }

  std::shared_ptr<arrow::RecordBatch> ReadBatch(int64_t offset) const {
    std::vector<int64_t> offsets(preamble_.begin(), std::ranges::lower_bound(preamble_, offset));
    offsets.push_back(offset);
    arrow::ipc::IpcReadOptions options;
    options.use_threads = false;
    options.memory_pool = arrow::system_memory_pool();
    const auto stream = OrThrow(arrow::ipc::RecordBatchStreamReader::Open(
        std::make_unique<ChosenMessages>(Map(), std::move(offsets)), options));
    std::shared_ptr<arrow::RecordBatch> batch = OrThrow(stream->Next());
    if (batch == nullptr) throw std::runtime_error("a batch is missing");
    return batch;
  }

  const SourceFile file_;
  std::vector<int64_t> preamble_;  // The offsets of the schema and the dictionaries.
  std::vector<Batch> batches_;
  int64_t size_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowReader>> OpenArrow(SourceFile file) {
  // The file format is the stream format between a magic number and a footer.
  ASSIGN_OR_RETURN(const std::string head, file.Read(0, 8));
  auto reader = std::make_unique<ArrowReader>(std::move(file));
  RETURN_IF_ERROR(CatchingDamage("Arrow", [&] {
    reader->Index(head.starts_with("ARROW1") ? 8 : 0);
    return absl::OkStatus();
  }));
  return reader;
}

}  // namespace cohort
