#pragma once

#include <c10/core/Device.h>

#include <string>
#include <vector>

namespace cohort::kernels {

class Ops;

struct KernelCheck {
  std::string name;
  double difference = 0;  // The largest, relative to the twin's largest value. It may be NaN.
  double tolerance = 0;
  std::string error;  // Why the kernel did not run, or empty.

  bool passed() const { return error.empty() && difference <= tolerance; }
};

// Runs each of the device's kernels on small inputs of odd sizes, and compares it with its twin on
// the CPU. It does not throw.
std::vector<KernelCheck> CheckKernels(c10::Device device);
std::vector<KernelCheck> CheckKernels(c10::Device device, const Ops& ops);

}  // namespace cohort::kernels
