cohort_benchmark(kernels_benchmark
  SOURCES kernels_benchmark.cc
  DEPS cohort_kernels cohort_device benchmark::benchmark)
