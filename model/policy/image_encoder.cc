#include "model/policy/image_encoder.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>

namespace cohort {
namespace {

c10::Stream CurrentStream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

struct ImageEncoder::Entry {
  int64_t bytes() const { return std::ssize(features) * features.front().nbytes(); }

  uint64_t key = 0;
  std::vector<at::Tensor> features;
  std::optional<c10::Event> computed;  // On a GPU.
};

ImageEncoder::ImageEncoder(std::unique_ptr<VisionTower> tower) : tower_(std::move(tower)) {}

ImageEncoder::~ImageEncoder() = default;

void ImageEncoder::Reset(int64_t capacity) {
  absl::MutexLock lock(&mutex_);
  entries_.clear();
  bytes_ = 0;
  capacity_ = capacity;
}

std::shared_ptr<const ImageEncoder::Entry> ImageEncoder::Find(uint64_t key) {
  absl::MutexLock lock(&mutex_);
  for (const auto& entry : entries_) {
    if (entry->key == key) return entry;
  }
  return nullptr;
}

void ImageEncoder::Keep(std::shared_ptr<const Entry> entry) {
  absl::MutexLock lock(&mutex_);
  bytes_ += entry->bytes();
  entries_.push_back(std::move(entry));
  for (; bytes_ > capacity_; entries_.pop_front()) bytes_ -= entries_.front()->bytes();
}

std::vector<at::Tensor> ImageEncoder::Encode(uint64_t key, const ImageView& image,
                                             const AdapterWeights* adapter) {
  if (adapter != nullptr && adapter->layout().config().TargetsTower())
    return tower_->Encode(image, adapter);
  if (const std::shared_ptr<const Entry> kept = Find(key)) {
    if (!kept->computed) return kept->features;
    const c10::Stream stream = CurrentStream(kept->features.front().device());
    kept->computed->block(stream);
    for (const at::Tensor& feature : kept->features) feature.record_stream(stream);
    return kept->features;
  }
  const auto entry = std::make_shared<Entry>(key, tower_->Encode(image));
  const at::Device device = entry->features.front().device();
  if (device.is_cuda()) entry->computed.emplace(device.type()).record(CurrentStream(device));
  Keep(entry);
  return entry->features;
}

}  // namespace cohort
