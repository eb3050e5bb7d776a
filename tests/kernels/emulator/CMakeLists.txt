file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(cohort_kernel_emulator OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(cohort_kernel_emulator PUBLIC cohort_kernels)

# A misaligned vector or an index outside its array, either of which a GPU would punish, traps.
set(traps -fsanitize=alignment,bounds,signed-integer-overflow -fsanitize-undefined-trap-on-error)
set_source_files_properties(kernels.cc PROPERTIES
  COMPILE_OPTIONS "${traps};-fno-strict-aliasing;-Wno-unknown-pragmas")
# The fortified longjmp refuses to change stacks.
set_source_files_properties(simt.cc PROPERTIES COMPILE_OPTIONS -U_FORTIFY_SOURCE)
set_source_files_properties(emulated_ops.cc PROPERTIES COMPILE_OPTIONS -O0)
