cohort_library(kernels USES runtime
  PRIVATE wheel::cudnn PkgConfig::highway "${COHORT_DEPS}/site/torch/lib/libgomp.so.1")

# at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
set_source_files_properties(cpu/parallel.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
# cuDNN's headers are slow to compile, and only describe graphs.
set_source_files_properties(cuda/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O0)

# Highway compiles these for SSSE3, AVX2 and AVX-512, and chooses as the program runs.
set(vectorized -O3 -fno-math-errno "-DHWY_DISABLED_TARGETS=(HWY_SCALAR|HWY_EMU128|HWY_SSE4|HWY_AVX3_DL)")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  list(APPEND vectorized -mssse3)
endif()
set_source_files_properties(cpu/panels.cc cpu/rows.cc cpu/scores.cc cpu/tile.cc PROPERTIES
  COMPILE_OPTIONS "${vectorized}")
