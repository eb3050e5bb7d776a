#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <c10/cuda/CUDAFunctions.h>
#include <gtest/gtest.h>

#include <string>
#include <tuple>
#include <vector>

#include "kernels/ops.h"

namespace cohort::kernels {

enum class Subject { kTwin, kCpu, kGpuTwin, kGpu };

// Runs one test body on each implementation and type. Inputs are made in float64 on the CPU, where
// the expected values are computed, and Put() hands them to the implementation.
class OpsTest : public testing::TestWithParam<std::tuple<Subject, at::ScalarType>> {
 public:
  static std::string Name(const testing::TestParamInfo<ParamType>& info) {
    const char* const names[] = {"Twin", "Cpu", "GpuTwin", "Gpu"};
    return std::string(names[static_cast<int>(std::get<0>(info.param))]) +
           c10::toString(std::get<1>(info.param));
  }

 protected:
  void SetUp() override {
    if (device().is_cuda() && c10::cuda::device_count() == 0) GTEST_SKIP() << "There is no GPU";
    // Only the CPU's kernels divide their own work between threads.
    at::set_num_threads(subject() == Subject::kCpu ? 2 : 1);
  }

  Subject subject() const { return std::get<0>(GetParam()); }
  at::ScalarType type() const { return std::get<1>(GetParam()); }
  at::Device device() const {
    return subject() >= Subject::kGpuTwin ? at::Device(at::kCUDA, 0) : at::kCPU;
  }

  const Ops& ops() const {
    const bool is_twin = subject() == Subject::kTwin || subject() == Subject::kGpuTwin;
    return is_twin ? ReferenceOps() : FusedOps(device());
  }

  // Normal values that the type under test holds exactly.
  at::Tensor Random(at::IntArrayRef sizes, double deviation = 1) {
    return at::randn(sizes, generator_).mul(deviation).to(type()).to(at::kDouble);
  }

  at::Tensor RandomIntegers(int64_t low, int64_t high, at::IntArrayRef sizes) {
    return at::randint(low, high, sizes, generator_, at::kLong);
  }

  at::Tensor Keys(int64_t count) { return RandomIntegers(INT64_MIN, INT64_MAX, {count}); }

  // Only float64 changes its type.
  at::Tensor Put(const at::Tensor& x) const {
    if (!x.defined()) return x;
    const at::ScalarType to = x.scalar_type() == at::kDouble ? type() : x.scalar_type();
    return x.detach().to(device(), to, /*non_blocking=*/false, /*copy=*/true).contiguous();
  }

  // One rounding to the type under test, or a few in float32, relative to the largest value.
  double Rounding() const { return type() == at::kFloat ? 3e-6 : 0x1p-8; }

  at::Generator generator_ = at::detail::createCPUGenerator(1);
};

#define COHORT_TEST_EACH_SUBJECT(suite, ...)                                                   \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                            \
                           testing::Combine(testing::Values(Subject::kTwin, Subject::kCpu,     \
                                                            Subject::kGpuTwin, Subject::kGpu), \
                                            testing::Values(__VA_ARGS__)),                     \
                           OpsTest::Name)

inline at::Tensor Double(const at::Tensor& x) { return x.detach().to(at::kCPU, at::kDouble); }

// NaN if either holds one, so that no bound is met.
inline double MaxError(const at::Tensor& actual, const at::Tensor& expected) {
  EXPECT_EQ(actual.sizes(), expected.sizes());
  return Double(actual).sub(Double(expected)).abs().max().item<double>();
}

inline double RelativeError(const at::Tensor& actual, const at::Tensor& expected) {
  return MaxError(actual, expected) / Double(expected).abs().max().item<double>();
}

}  // namespace cohort::kernels
