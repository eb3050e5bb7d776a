#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "model/policy/row_packer.h"

namespace cohort {

// The linear layers' results for the prompts that a sampler has prefilled under one version of a
// job's adapter. A learner that has the same version reads them, and does not compute them again.
// It is for a sampler and a learner that take turns on one stream, and has no lock of its own.
class PromptCache {
 public:
  struct Size {
    int64_t tokens = 0;
    int64_t sites = 0;  // The first of PrefilledSites.
    int64_t shortest_prefix = 0;
  };

  // Takes all its memory at once.
  PromptCache(const Model& model, const Size& size);

  // Runs the prefill, and keeps the products of those `prefixes` that there is room for. What was
  // kept under another version is forgotten.
  void Prefill(DecoderInput input, std::span<const RowPacker::Prefix> prefixes, int version);

  // For LoraPass::kept. Null if none of them is kept under this version.
  std::shared_ptr<const KeptProducts> Find(std::span<const RowPacker::Prefix> prefixes,
                                           int version) const;

 private:
  // A prefix's tokens, and the keys of its images.
  using Key = std::pair<std::vector<int32_t>, std::vector<uint64_t>>;
  static Key KeyOf(const ModelPrompt& prompt);

  const Decoder& decoder_;
  const Size size_;
  std::vector<at::Tensor> by_site_;
  int version_ = 0;
  int64_t used_slots_ = 0;
  std::map<Key, int64_t> first_slots_;
};

}  // namespace cohort
