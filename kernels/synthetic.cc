#include "kernels/synthetic.h"

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <numeric>

#include "kernels/pointers.h"

namespace cohort::kernels {
namespace {

int PagesFor(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

}  // namespace

int SyntheticGroups::Tokens() const {
  return count * std::accumulate(samples.begin(), samples.end(), prompt);
}

int SyntheticGroups::Pages() const {
  int pages = PagesFor(prompt);
  for (const int length : samples) pages += PagesFor(length);
  return count * pages;
}

std::vector<Segment> SyntheticGroups::Segments() const {
  std::vector<Segment> segments;
  for (int group = 0, row = 0; group < count; ++group) {
    const int prefix = row;
    segments.push_back({row, prompt});
    row += prompt;
    for (const int length : samples) {
      segments.push_back({row, length, prefix, prompt});
      row += length;
    }
  }
  return segments;
}

DecodeLayout SyntheticGroups::Layout(int heads, at::Device device) const {
  const int rows = Rows(), size = samples.size();
  const at::Tensor starts = at::zeros({rows + 1}, at::kInt).fill_(rows);
  const at::Tensor prompt_lengths = at::zeros({rows}, at::kInt);
  const at::Tensor prompt_pages = at::zeros({rows, PagesFor(prompt)}, at::kInt);
  const at::Tensor own_lengths = at::zeros({rows}, at::kInt);
  const at::Tensor own_pages = at::zeros({rows, PagesFor(std::ranges::max(samples))}, at::kInt);
  int page = 0;
  const auto take = [&](const at::Tensor& lengths, const at::Tensor& pages, int index, int length) {
    Data<int>(lengths)[index] = length;
    for (int i = 0; i < PagesFor(length); ++i) Data<int>(pages)[index * pages.size(1) + i] = page++;
  };
  for (int group = 0; group < count; ++group) {
    Data<int>(starts)[group] = group * size;
    take(prompt_lengths, prompt_pages, group, prompt);
    for (int i = 0; i < size; ++i) take(own_lengths, own_pages, group * size + i, samples[i]);
  }
  return {starts.to(device),
          prompt_lengths.to(device),
          prompt_pages.to(device),
          own_lengths.to(device),
          own_pages.to(device),
          size,
          at::zeros({rows, heads}, at::device(device).dtype(at::kInt))};
}

at::Tensor LastSlots(const DecodeLayout& layout) {
  const at::Tensor last = layout.own_lengths.to(at::kLong).sub(1).unsqueeze(1);
  const at::Tensor pages = layout.own_pages.gather(1, last.floor_divide(kPageTokens));
  return last.remainder(kPageTokens).add(pages, /*alpha=*/kPageTokens).flatten();
}

SamplingOptions UniformSampling::For(const at::Tensor& batch) const {
  const at::Tensor row = at::tensor({logits.temperature, static_cast<float>(top_k), top_p});
  return {row.repeat({batch.size(0), 1}).to(batch.device()), logits.softcap, logits.banned};
}

}  // namespace cohort::kernels
