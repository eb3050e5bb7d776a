#pragma once

#include <string>
#include <vector>

#include "kernels/experts.h"
#include "kernels/matrix.h"
#include "model/config/linear_site.h"
#include "model/weights/weight_source.h"

// Frozen matrices on the source's device, as training sees them. With `quantize`, one that the
// checkpoint has plain is quantised to NF4.
namespace cohort {

using kernels::Matrix;

absl::StatusOr<Matrix> LoadMatrix(WeightSource& weights, const std::string& name, const Cut& cut,
                                  bool quantize);

// One site of all experts. A checkpoint has a matrix for each module of each, or else all of them
// in the tensor `joined`. `prefix` stands before the site's parent.
absl::StatusOr<kernels::Experts> LoadExperts(WeightSource& weights, const std::string& prefix,
                                             const LinearSite& site, const std::string& joined,
                                             int count, bool quantize);

}  // namespace cohort
