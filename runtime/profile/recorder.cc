#include "runtime/profile/recorder.h"

#include <ATen/record_function.h>
#include <cupti.h>
#include <fcntl.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <unistd.h>

#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "cohort/v1/profile.pb.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr absl::Duration kWriteInterval = absl::Milliseconds(200);
constexpr size_t kCuptiBufferBytes = 4 << 20;

class Recorder {
 public:
  static Recorder& Get() {
    static auto* const recorder = new Recorder;
    return *recorder;
  }

  void Add(absl::string_view name, int64_t begin, int64_t end) {
    absl::MutexLock lock(&mutex_);
    const auto [entry, is_new] = numbers_.try_emplace(name, numbers_.size());
    if (is_new) part_.add_new_names(std::string(name));
    part_.add_names(entry->second);
    part_.add_begins(begin);
    part_.add_ends(end);
  }

  v1::ProfilePart Take() {
    absl::MutexLock lock(&mutex_);
    return std::exchange(part_, {});
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, int> numbers_ ABSL_GUARDED_BY(mutex_);
  v1::ProfilePart part_ ABSL_GUARDED_BY(mutex_);
};

void RecordOps() {
  thread_local int depth = 0;
  thread_local int64_t began = 0;
  at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
        if (depth++ == 0) began = absl::GetCurrentTimeNanos();
        return nullptr;
      },
      [](const at::RecordFunction& op, at::ObserverContext*) {
        if (--depth == 0) Recorder::Get().Add(op.name(), began, absl::GetCurrentTimeNanos());
      }));
}

template <typename Record>
void AddActivity(const CUpti_Activity* activity, absl::string_view name) {
  const auto& record = *reinterpret_cast<const Record*>(activity);
  Recorder::Get().Add(name, static_cast<int64_t>(record.start), static_cast<int64_t>(record.end));
}

void ReadActivities(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  for (CUpti_Activity* activity = nullptr;
       cuptiActivityGetNextRecord(buffer, filled, &activity) == CUPTI_SUCCESS;) {
    if (activity->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      using Kernel = CUpti_ActivityKernel10;
      AddActivity<Kernel>(activity, reinterpret_cast<const Kernel*>(activity)->name);
    } else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      AddActivity<CUpti_ActivityMemcpy6>(activity, "copy");
    } else if (activity->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
      AddActivity<CUpti_ActivityMemset4>(activity, "fill");
    }
  }
  delete[] buffer;
}

absl::Status CuptiStatus(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return absl::OkStatus();
  const char* text = "unknown";
  cuptiGetResultString(result, &text);
  return Fault("CUPTI cannot record the GPU's kernels (", text, "). Is another profiler attached?");
}

// On Linux, CUPTI's times are those of the system's clock.
absl::Status RecordKernels() {
  const auto new_buffer = [](uint8_t** buffer, size_t* size, size_t* most_records) {
    *buffer = new uint8_t[*size = kCuptiBufferBytes];
    *most_records = 0;
  };
  RETURN_IF_ERROR(CuptiStatus(cuptiActivityRegisterCallbacks(new_buffer, ReadActivities)));
  for (const CUpti_ActivityKind kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                        CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
    RETURN_IF_ERROR(CuptiStatus(cuptiActivityEnable(kind)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status StartProfiling(bool gpu, const fs::path& folder) {
  ASSIGN_OR_RETURN(File file, File::Open(folder / absl::StrCat(::getpid()), O_WRONLY | O_CREAT));
  if (gpu) {
    RETURN_IF_ERROR(RecordKernels());
  } else {
    RecordOps();
  }
  // A child process is killed at the end, so none can wait to write until then.
  std::thread([gpu, file = std::move(file)] {
    for (bool written = true; written;) {
      absl::SleepFor(kWriteInterval);
      const int64_t now = absl::GetCurrentTimeNanos();
      if (gpu) cuptiActivityFlushAll(0);
      v1::ProfilePart part = Recorder::Get().Take();
      part.set_until(now);
      written = google::protobuf::util::SerializeDelimitedToFileDescriptor(part, file.fd());
    }
  }).detach();
  return absl::OkStatus();
}

}  // namespace cohort
