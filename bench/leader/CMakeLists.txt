cohort_benchmark(leader_benchmark
  SOURCES leader_benchmark.cc simulated_worker.cc
  DEPS cohort_cli cohort_comm cohort_device cohort_model_input cohort_workloads)
add_dependencies(leader_benchmark cohort)
