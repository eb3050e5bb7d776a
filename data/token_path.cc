#include "data/token_path.h"

#include <algorithm>

namespace cohort {

int SharedLength(const v1::Prompt& a, const v1::Prompt& b) {
  auto length = static_cast<int>(std::ranges::mismatch(a.token_ids(), b.token_ids()).in1 -
                                 a.token_ids().begin());
  const auto same = [](const v1::PromptImage& x, const v1::PromptImage& y) {
    return x.first_token() == y.first_token() && x.data() == y.data();
  };
  const auto [in_a, in_b] = std::ranges::mismatch(a.images(), b.images(), same);
  if (in_a != a.images().end()) length = std::min(length, in_a->first_token());
  if (in_b != b.images().end()) length = std::min(length, in_b->first_token());
  return length;
}

v1::Prompt Slice(const v1::Prompt& path, int begin, int end) {
  v1::Prompt part;
  part.mutable_token_ids()->Add(path.token_ids().begin() + begin, path.token_ids().begin() + end);
  for (const v1::PromptImage& image : path.images()) {
    if (image.first_token() < begin || image.first_token() >= end) continue;
    (*part.add_images() = image).set_first_token(image.first_token() - begin);
  }
  return part;
}

void Append(const v1::Prompt& more, v1::Prompt& path) {
  for (const v1::PromptImage& image : more.images())
    (*path.add_images() = image).set_first_token(path.token_ids_size() + image.first_token());
  path.mutable_token_ids()->MergeFrom(more.token_ids());
}

void CopyRest(const v1::Prompt& path, int shared, v1::Prompt& copy) {
  copy.mutable_token_ids()->Truncate(shared);
  while (!copy.images().empty() && copy.images().rbegin()->first_token() >= shared)
    copy.mutable_images()->RemoveLast();
  Append(Slice(path, shared, path.token_ids_size()), copy);
}

}  // namespace cohort
