# The concurrent parts that hold no sockets or tensors, built once more under ThreadSanitizer.
unit_test(races_test without_tensors *_test.cc)
set(parts
  learner/batch/dispatcher.cc
  learner/batch/well_formed.cc
  learner/cluster/fair_share.cc
  learner/cluster/rank_group.cc
  learner/cluster/run_workers.cc
  learner/cluster/worker_hub.cc
  rewards/scorer.cc
  rollout/worker/serve_runs.cc
  rollout/worker/worker_state.cc
  runtime/base/thread_pool.cc
  services/jobs/database.cc
  services/jobs/job_progress.cc
  services/jobs/job_queue.cc
  services/jobs/job_store.cc
  services/jobs/rate_limiter.cc
  services/jobs/running_jobs.cc)
list(TRANSFORM parts PREPEND "${PROJECT_SOURCE_DIR}/")
target_sources(races_test PRIVATE ${parts})
target_include_directories(races_test BEFORE PRIVATE include)
# Protobuf lays its messages out differently if it sees the macro, and its library did not.
target_compile_options(races_test PRIVATE -fsanitize=thread -U__SANITIZE_THREAD__ -g1)
target_link_options(races_test PRIVATE -fsanitize=thread)
# Only the sources' first build is linted.
set_target_properties(races_test PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
