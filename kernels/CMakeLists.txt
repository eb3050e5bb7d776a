cohort_library(cohort_kernels
  PUBLIC wheel::torch
  PRIVATE cohort_base wheel::cudnn absl::function_ref "${COHORT_DEPS}/site/torch/lib/libgomp.so.1")
file(GLOB sources CONFIGURE_DEPENDS reference/*.cc cpu/*.cc cuda/*.cc cuda/*.cu)
target_sources(cohort_kernels PRIVATE ${sources})

# at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
set_source_files_properties(cpu/parallel.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
# cuDNN's headers are slow to compile, and only describe graphs.
set_source_files_properties(cuda/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(cpu/rows.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
