cohort_library(kernels USES runtime PRIVATE wheel::cudnn "${COHORT_DEPS}/site/torch/lib/libgomp.so.1")

# at::parallel_for is inline, and runs on one thread unless its caller is compiled with OpenMP.
set_source_files_properties(cpu/parallel.cc PROPERTIES COMPILE_OPTIONS -fopenmp)
# cuDNN's headers are slow to compile, and only describe graphs.
set_source_files_properties(cuda/cudnn_attention.cc PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(cpu/rows.cc PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
