#include "text/bpe/model.h"

#include <algorithm>
#include <atomic>
#include <functional>

#include "absl/strings/str_format.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/unicode/unicode.h"

namespace cohort::bpe {
namespace {

uint64_t Pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

struct Link {
  int32_t previous;
  int32_t next;
};

}  // namespace

absl::StatusOr<Model> Model::Create(const std::vector<std::pair<std::string, int32_t>>& vocabulary,
                                    const std::vector<std::string>& merges,
                                    const Options& options) {
  Model model;
  model.options_ = options;
  model.tokens_.reserve(vocabulary.size());
  for (const auto& [token, id] : vocabulary) model.tokens_[token].id = id;
  model.merges_.reserve(merges.size() / 2);
  for (size_t at = 0; at + 1 < merges.size(); at += 2) {
    const auto rank = static_cast<int32_t>(at / 2);
    const int32_t left = model.Find(merges[at]);
    const int32_t right = model.Find(merges[at + 1]);
    const int32_t joined = model.Find(merges[at] + merges[at + 1]);
    if (left == kNoToken || right == kNoToken || joined == kNoToken) {
      return InputError("merge ", rank, " needs a token that is not in the vocabulary");
    }
    model.merges_[Pack(left, right)] = {rank, joined};
  }
  for (char32_t character = 0; character < model.character_ids_.size(); ++character) {
    std::string token;
    unicode::Append(character, token);
    model.character_ids_[character] = model.Find(token);
  }
  for (int byte = 0; byte < 256; ++byte) {
    model.byte_ids_[byte] =
        options.byte_fallback ? model.Find(absl::StrFormat("<0x%02X>", byte)) : kNoToken;
  }
  if (!options.unknown_token.empty()) {
    model.unknown_id_ = model.Find(options.unknown_token);
    if (model.unknown_id_ == kNoToken) return InputError("unk_token is not in the vocabulary");
  }
  return model;
}

int32_t Model::Find(std::string_view token) const {
  const auto found = tokens_.find(AbslView(token));
  return found == tokens_.end() ? kNoToken : found->second.id;
}

void Model::Encode(std::string_view word, std::vector<int32_t>& ids) const {
  const size_t start = ids.size();
  const auto merge = [&] {
    Spell(word, ids);
    if (ids.size() > start + 1) MergeFrom(start, ids);
  };
  const auto found = tokens_.find(AbslView(word));
  if (found == tokens_.end()) return merge();
  const Token& token = found->second;
  const std::atomic_ref<Merges> known(token.merges);
  const Merges merges = known.load(std::memory_order_relaxed);
  if (options_.ignore_merges || merges == Merges::kWhole) return ids.push_back(token.id);
  merge();
  if (merges != Merges::kNotKnown) return;
  const bool whole = ids.size() == start + 1 && ids.back() == token.id;
  known.store(whole ? Merges::kWhole : Merges::kOtherwise, std::memory_order_relaxed);
}

void Model::Spell(std::string_view word, std::vector<int32_t>& ids) const {
  const auto has_token = [&](unsigned char byte) { return byte_ids_[byte] != kNoToken; };
  bool after_unknown = false;
  for (size_t at = 0; at < word.size();) {
    const size_t start = at;
    const char32_t character = unicode::Next(word, at);
    const std::string_view bytes = word.substr(start, at - start);
    const int32_t id = character < character_ids_.size() ? character_ids_[character] : Find(bytes);
    const bool fused = std::exchange(after_unknown, false) && options_.fuse_unknown;
    if (id != kNoToken) {
      ids.push_back(id);
    } else if (std::ranges::all_of(bytes, has_token)) {
      for (const unsigned char byte : bytes) ids.push_back(byte_ids_[byte]);
    } else if (unknown_id_ != kNoToken) {
      if (!fused) ids.push_back(unknown_id_);
      after_unknown = true;
    }
  }
}

// The symbols form a linked list, and a heap holds the candidate pairs, lowest rank first and then
// leftmost. A candidate that an earlier merge has spoiled is noticed when it comes up.
void Model::MergeFrom(size_t start, std::vector<int32_t>& ids) const {
  int32_t* const symbols = ids.data() + start;
  const auto count = static_cast<int32_t>(ids.size() - start);
  thread_local std::vector<Link> links;
  thread_local std::vector<uint64_t> heap;
  links.resize(count);
  for (int32_t at = 0; at < count; ++at) links[at] = {at - 1, at + 1};

  const auto merge_at = [&](int32_t at) -> const Merge* {
    if (at < 0 || links[at].next == count) return nullptr;
    const auto found = merges_.find(Pack(symbols[at], symbols[links[at].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto offer = [&](int32_t at) {
    if (const Merge* const merge = merge_at(at)) {
      heap.push_back(Pack(merge->rank, at));
      std::ranges::push_heap(heap, std::greater());
    }
  };
  for (int32_t at = 0; at + 1 < count; ++at) offer(at);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const uint64_t candidate = heap.back();
    heap.pop_back();
    const auto at = static_cast<int32_t>(candidate);
    const Merge* const merge = merge_at(at);
    if (merge == nullptr || Pack(merge->rank, at) != candidate) continue;
    const int32_t absorbed = links[at].next;
    symbols[at] = merge->id;
    symbols[absorbed] = kNoToken;
    links[at].next = links[absorbed].next;
    if (links[at].next < count) links[links[at].next].previous = at;
    offer(links[at].previous);
    offer(at);
  }
  ids.erase(std::remove(ids.end() - count, ids.end(), kNoToken), ids.end());
  // One huge word must not pin its scratch space to the thread.
  if (count > 1 << 16) {
    links = std::vector<Link>();
    heap = std::vector<uint64_t>();
  }
}

}  // namespace cohort::bpe
