#include "model/policy/prompt_cache.h"

#include <ATen/ops/empty.h>

#include <ranges>

namespace cohort {

PromptCache::PromptCache(const Model& model, const Size& size)
    : decoder_(model.decoder), size_(size) {
  const std::vector<PrefilledSite> sites = PrefilledSites(PartShapes(model.config));
  by_site_.resize(LinearSites(model.config).size());
  for (const PrefilledSite& site : std::views::take(sites, size.sites))
    by_site_[site.index] = at::empty({size.tokens, site.outputs}, model.options);
}

PromptCache::Key PromptCache::KeyOf(const ModelPrompt& prompt) {
  Key key = {{prompt.tokens.begin(), prompt.tokens.end() - 1}, {}};
  for (const ModelPrompt::Image& image : prompt.images) key.second.push_back(image.key);
  return key;
}

void PromptCache::Prefill(DecoderInput input, std::span<const RowPacker::Prefix> prefixes,
                          int version) {
  if (std::exchange(version_, version) != version) {
    first_slots_.clear();
    used_slots_ = 0;
  }
  const auto kept = std::make_shared<KeptProducts>(by_site_);
  std::map<Key, int64_t> added;
  for (const auto& [prompt, row] : prefixes) {
    const int64_t count = prompt->prefix_length();
    if (count < size_.shortest_prefix || used_slots_ + count > size_.tokens) continue;
    Key key = KeyOf(*prompt);
    if (first_slots_.contains(key) || !added.emplace(std::move(key), used_slots_).second) continue;
    kept->runs.push_back({row, used_slots_, count});
    used_slots_ += count;
  }
  input.lora.kept = kept;
  decoder_.Prefill(input);
  first_slots_.merge(added);  // Only now, as the prefill may throw.
}

std::shared_ptr<const KeptProducts> PromptCache::Find(std::span<const RowPacker::Prefix> prefixes,
                                                      int version) const {
  if (version != version_) return nullptr;
  KeptProducts kept = {.by_site = by_site_, .known = true};
  for (const auto& [prompt, row] : prefixes) {
    if (const auto found = first_slots_.find(KeyOf(*prompt)); found != first_slots_.end())
      kept.runs.push_back({row, found->second, prompt->prefix_length()});
  }
  return kept.runs.empty() ? nullptr : std::make_shared<KeptProducts>(std::move(kept));
}

}  // namespace cohort
