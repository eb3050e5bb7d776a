#include "model/decoder/adapter_table.h"

#include <ATen/ops/stack.h>

#include <algorithm>

namespace cohort {

AdapterTable::AdapterTable(const ModelConfig& model, at::Device device, int capacity)
    : adapters_(capacity),
      sites_(LinearSites(model).size(), {std::vector<kernels::LowRankFactors>(capacity)}),
      addresses_(kernels::FactorAddresses(sites_[0].factors)
                     .repeat({std::ssize(sites_), 1, 1})
                     .to(device)) {
  for (int index = 0; index < std::ssize(sites_); ++index)
    sites_[index].addresses = addresses_[index];
}

int AdapterTable::Add(const AdapterWeights& adapter) {
  const auto number = static_cast<int>(std::ranges::find(adapters_, nullptr) - adapters_.begin());
  TORCH_CHECK(number < std::ssize(adapters_), "the table of adapters is full");
  Set(number, &adapter);
  return number;
}

void AdapterTable::Set(int number, const AdapterWeights* adapter) {
  adapters_[number] = adapter;
  std::vector<at::Tensor> addresses;
  for (int index = 0; index < std::ssize(sites_); ++index) {
    kernels::LowRankFactors& factors = sites_[index].factors[number] = {};
    if (adapter != nullptr) factors = {adapter->factors(index).a, adapter->factors(index).b};
    addresses.push_back(kernels::FactorAddresses(sites_[index].factors));
  }
  addresses_.copy_(at::stack(addresses));
}

}  // namespace cohort
