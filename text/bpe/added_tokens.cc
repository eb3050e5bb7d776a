#include "text/bpe/added_tokens.h"

#include "text/unicode/unicode.h"

namespace cohort::bpe {

void AddedTokens::Add(std::string_view content, Token token) {
  if (content.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(content.front()));
  uint64_t node = 0;
  for (const unsigned char byte : content) {
    const auto [child, is_new] = children_.try_emplace(node * 256 + byte, nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = child->second;
  }
  nodes_[node] = token;
}

AddedTokens::Cut AddedTokens::CutFirst(std::string_view text) const {
  for (size_t start = 0; start < text.size(); ++start) {
    if (!first_bytes_[static_cast<unsigned char>(text[start])]) continue;
    const Token* longest = nullptr;
    size_t end = 0;
    uint64_t node = 0;
    for (size_t at = start; at < text.size(); ++at) {
      const auto child = children_.find(node * 256 + static_cast<unsigned char>(text[at]));
      if (child == children_.end()) break;
      node = child->second;
      if (nodes_[node].id == kNoToken) continue;
      longest = &nodes_[node];
      end = at + 1;
    }
    if (longest == nullptr) continue;
    Cut cut = {text.substr(0, start), longest->id, text.substr(end)};
    if (longest->strip_left) cut.before = unicode::StripEnd(cut.before, unicode::IsWhiteSpace);
    if (longest->strip_right) cut.after = unicode::StripStart(cut.after, unicode::IsWhiteSpace);
    return cut;
  }
  return {text, kNoToken, {}};
}

}  // namespace cohort::bpe
