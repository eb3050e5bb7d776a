cohort_library(cohort_doctor
  PUBLIC cohort_base cohort_proto cohort_plan
  PRIVATE wheel::cudart ${CMAKE_DL_LIBS})
string(REPLACE ";" "," architectures "${CMAKE_CUDA_ARCHITECTURES}")
set_source_files_properties(cuda_readings.cc PROPERTIES
  COMPILE_DEFINITIONS COHORT_CUDA_ARCHITECTURES="${architectures}")
