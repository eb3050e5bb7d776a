#include "columnar/batch_spill.h"

#include <arrow/buffer.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <arrow/ipc/writer.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>

#include "columnar/arrow_rows.h"
#include "data/readers/scratch_file.h"

namespace cohort {
namespace {

// Whatever the cause, it is not the fault of a row.
absl::Status ScratchFault(const absl::Status& cause) {
  return Fault("shuffling a Parquet file takes as much scratch space as its rows: ",
               cause.message());
}

}  // namespace

absl::StatusOr<BatchSpill> BatchSpill::Create(const fs::path& folder) {
  absl::StatusOr<File> file = OpenScratchFile(folder);
  if (!file.ok()) return ScratchFault(file.status());
  return BatchSpill(*std::move(file));
}

absl::StatusOr<BatchSpill::Place> BatchSpill::Append(const arrow::RecordBatch& batch) {
  // Each batch is a stream of its own, with its dictionaries. The schema's metadata can be long.
  const std::shared_ptr<arrow::RecordBatch> bare = batch.ReplaceSchemaMetadata(nullptr);
  arrow::ipc::IpcWriteOptions options;
  options.memory_pool = arrow::system_memory_pool();
  options.use_threads = false;
  const auto sink = OrThrow(arrow::io::BufferOutputStream::Create(4096, options.memory_pool));
  const auto writer = OrThrow(arrow::ipc::MakeStreamWriter(sink, bare->schema(), options));
  OrThrow(writer->WriteRecordBatch(*bare));
  OrThrow(writer->Close());
  const std::shared_ptr<arrow::Buffer> bytes = OrThrow(sink->Finish());

  ASSIGN_OR_RETURN(const int64_t offset, file_.Size());
  const absl::Status status = file_.Write(absl::string_view(bytes->data_as<char>(), bytes->size()));
  if (!status.ok()) return ScratchFault(status);
  return Place{offset, bytes->size()};
}

absl::StatusOr<std::shared_ptr<arrow::RecordBatch>> BatchSpill::Read(Place place) const {
  arrow::ipc::IpcReadOptions options;
  options.memory_pool = arrow::system_memory_pool();
  options.use_threads = false;
  const std::shared_ptr<arrow::Buffer> bytes =
      OrThrow(arrow::AllocateBuffer(place.bytes, options.memory_pool));
  const absl::Status status =
      file_.ReadAt(place.offset, std::span(bytes->mutable_data_as<char>(), place.bytes));
  if (!status.ok()) return ScratchFault(status);
  const auto source = std::make_shared<arrow::io::BufferReader>(bytes);
  return OrThrow(OrThrow(arrow::ipc::RecordBatchStreamReader::Open(source, options))->Next());
}

}  // namespace cohort
