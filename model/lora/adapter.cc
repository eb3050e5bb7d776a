#include "model/lora/adapter.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "runtime/base/hash.h"
#include "runtime/base/random.h"

namespace cohort {

AdapterLayout::AdapterLayout(const ModelConfig& model, const LoraConfig& lora) : config_(lora) {
  const auto linears = LinearModules(model);
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    for (int projection = 0; projection < kProjections; ++projection) {
      starts_.push_back(modules_.size());
      int column = 0;
      for (size_t i = 0; i < linears.size(); ++i) {
        const LinearModule& linear = linears[i];
        if (linear.projection != projection) continue;
        if (lora.Targets(linear.name)) {
          modules_.push_back({.name = absl::StrCat(model.module_prefix, "layers.", layer, ".",
                                                   linear.parent, ".", linear.name),
                              .id = layer * linears.size() + i,
                              .inputs = linear.inputs,
                              .outputs = linear.outputs,
                              .first_output = column,
                              .a_offset = size_});
          size_ += int64_t{lora.rank} * linear.inputs;
        }
        column += linear.outputs;
      }
      for (Module& module : std::span(modules_).subspan(starts_.back())) {
        module.b_offset = size_;
        size_ += int64_t{lora.rank} * module.outputs;
      }
    }
  }
  starts_.push_back(modules_.size());
}

std::span<const AdapterLayout::Module> AdapterLayout::modules(int layer,
                                                              Projection projection) const {
  const int index = layer * kProjections + projection;
  return modules().subspan(starts_[index], starts_[index + 1] - starts_[index]);
}

at::Tensor AdapterLayout::A(const at::Tensor& flat, const Module& module) const {
  return StackedA(flat, {&module, 1});
}

at::Tensor AdapterLayout::B(const at::Tensor& flat, const Module& module) const {
  return flat.as_strided({module.outputs, config_.rank}, {config_.rank, 1},
                         flat.storage_offset() + module.b_offset);
}

at::Tensor AdapterLayout::StackedA(const at::Tensor& flat, std::span<const Module> modules) const {
  const Module& first = modules.front();
  return flat.as_strided({std::ssize(modules) * config_.rank, first.inputs}, {first.inputs, 1},
                         flat.storage_offset() + first.a_offset);
}

at::Tensor AdapterLayout::Initial(uint64_t seed) const {
  at::Tensor flat = at::zeros({size_}, at::kFloat);
  for (const Module& module : modules_) {
    const uint64_t key = RandomKey(seed, Stream::kAdapterInit, module.id);
    const double bound = 1 / std::sqrt(module.inputs);
    float* const a = flat.data_ptr<float>() + module.a_offset;
    for (int64_t i = 0; i < int64_t{config_.rank} * module.inputs; ++i) {
      a[i] = static_cast<float>(bound * (static_cast<double>(Derive(key, i) >> 11) * 0x1p-52 - 1));
    }
  }
  return flat;
}

uint64_t AdapterChecksum(const at::Tensor& flat) {
  // Integer sums, which wrap, are the same in any order and on every device. Only they leave it.
  constexpr int64_t kBlock = 1024;
  const at::Tensor bits = flat.view(at::kInt);
  const int64_t whole = bits.numel() / kBlock * kBlock;
  const at::Tensor blocks = bits.narrow(0, 0, whole).view({whole / kBlock, kBlock});
  const at::Tensor sums = blocks.sum(1, /*keepdim=*/false, at::kInt).cpu();
  const at::Tensor rest = bits.slice(0, whole).cpu();
  return Checksum(sums.const_data_ptr(), sums.nbytes(),
                  Checksum(rest.const_data_ptr(), rest.nbytes()));
}

}  // namespace cohort
