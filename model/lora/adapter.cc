#include "model/lora/adapter.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "model/config/vision_family.h"
#include "runtime/base/hash.h"
#include "runtime/base/random.h"

namespace cohort {

// Modules were once named as published checkpoints still name their tensors.
ModuleSpellings EarlierSpellings(const ModelConfig& model) {
  ModuleSpellings spellings;
  if (model.vision) spellings = model.vision->Spellings();
  spellings.emplace_back(model.tensor_prefix + "layers.", model.module_prefix + "layers.");
  return spellings;
}

AdapterLayout::AdapterLayout(const ModelConfig& model, const LoraConfig& lora)
    : config_(lora), spellings_(EarlierSpellings(model)) {
  uint64_t id = 0;
  for (const LinearSite& site : AdaptableSites(model)) {
    starts_.push_back(modules_.size());
    int column = 0;
    for (const LinearSite::Module& module : site.modules) {
      if (lora.Targets(site, module)) {
        modules_.push_back({.name = ModuleName(model, site, module),
                            .id = id,
                            .inputs = static_cast<int>(module.cut.whole_columns),
                            .outputs = static_cast<int>(module.cut.whole_rows),
                            .cut = module.cut,
                            .first_output = column,
                            .a_offset = size_});
        size_ += lora.rank * module.cut.whole_columns;
      }
      column += module.outputs;
      ++id;
    }
    for (Module& module : std::span(modules_).subspan(starts_.back())) {
      module.b_offset = size_;
      size_ += int64_t{lora.rank} * module.outputs;
    }
  }
  starts_.push_back(modules_.size());
}

std::span<const AdapterLayout::Module> AdapterLayout::modules(int site) const {
  return modules().subspan(starts_[site], starts_[site + 1] - starts_[site]);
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

at::Tensor AdapterLayout::OwnA(const at::Tensor& flat, std::span<const Module> modules) const {
  const Interval columns = modules.front().cut.columns;
  return StackedA(flat, modules).narrow(1, columns.begin, columns.size);
}

void AdapterLayout::ForOwnB(const at::Tensor& flat, const Module& module,
                            absl::FunctionRef<void(const at::Tensor&, int64_t)> visit) const {
  int64_t column = module.first_output;
  for (const Interval& run : module.cut.rows)
    visit(B(flat, module).narrow(0, run.begin, run.size), std::exchange(column, column + run.size));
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
