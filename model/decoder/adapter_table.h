#pragma once

#include <vector>

#include "kernels/row_adapters.h"
#include "model/decoder/adapter_weights.h"

namespace cohort {

// The adapters that the rows of one decode batch may have. It copies no weights, and graphs that
// were captured with it stay valid as adapters come and go.
class AdapterTable {
 public:
  AdapterTable(const ModelConfig& model, at::Device device, int capacity);

  // Returns the number by which rows name the adapter, which must stay until it is removed.
  int Add(const AdapterWeights& adapter);
  void Remove(int number) { Set(number, nullptr); }

  const kernels::FactorTable& site(int index) const { return sites_[index]; }

 private:
  void Set(int number, const AdapterWeights* adapter);

  std::vector<const AdapterWeights*> adapters_;
  std::vector<kernels::FactorTable> sites_;
  at::Tensor addresses_;  // Of all sites.
};

}  // namespace cohort
