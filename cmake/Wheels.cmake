# The libraries inside the pinned wheels, linked by hand: find_package(Torch) would ask for a whole
# CUDA toolkit and put the wheel's own Protobuf headers on the include path.

set(site "${COHORT_DEPS}/site")
if(NOT EXISTS "${site}/torch/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LibTorch is not in ${COHORT_DEPS}. Run tools/setup.sh, or make build.")
endif()

function(cohort_wheel_library name)
  cmake_parse_arguments(arg "" "" "INCLUDE;LINK;DEFINE" ${ARGN})
  add_library(${name} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${name} SYSTEM INTERFACE ${arg_INCLUDE})
  target_link_libraries(${name} INTERFACE ${arg_LINK})
  target_compile_definitions(${name} INTERFACE ${arg_DEFINE})
endfunction()

cohort_wheel_library(wheel::cudart
  INCLUDE "${COHORT_DEPS}/cuda/include" "${COHORT_DEPS}/cuda/include/cccl"
  LINK "${site}/nvidia/cu13/lib/libcudart.so.13")
cohort_wheel_library(wheel::cupti LINK "${site}/nvidia/cu13/lib/libcupti.so.13" wheel::cudart)
cohort_wheel_library(wheel::nccl
  INCLUDE "${site}/nvidia/nccl/include"
  LINK "${site}/nvidia/nccl/lib/libnccl.so.2" wheel::cudart)
# cuDNN compiles attention with NVRTC, which opens its builtins by name and has no search path of its
# own. It finds the wheel's only if they are loaded already.
cohort_wheel_library(wheel::cudnn
  INCLUDE "${site}/nvidia/cudnn/include" "${site}/include"
  LINK "${site}/nvidia/cudnn/lib/libcudnn.so.9" wheel::cudart
       "-Wl,--push-state,--no-as-needed,${site}/nvidia/cu13/lib/libnvrtc-builtins.so.13.0,--pop-state"
  DEFINE CUDNN_FRONTEND_SKIP_JSON_LIB)
# libtorch_cuda registers its operators when it loads, so it must stay even where no symbol is used.
cohort_wheel_library(wheel::torch
  INCLUDE "${COHORT_DEPS}/include"
  LINK "-Wl,--push-state,--no-as-needed" "${site}/torch/lib/libtorch_cuda.so" "-Wl,--pop-state"
       "${site}/torch/lib/libtorch_cpu.so" "${site}/torch/lib/libc10_cuda.so"
       "${site}/torch/lib/libc10.so" wheel::cudart
  DEFINE USE_DISTRIBUTED USE_C10D_GLOO USE_C10D_NCCL)
file(GLOB arrow "${site}/pyarrow/libarrow.so.*" "${site}/pyarrow/libparquet.so.*")
cohort_wheel_library(wheel::arrow INCLUDE "${COHORT_DEPS}/include" LINK ${arrow})
