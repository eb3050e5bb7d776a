# A job's gauges keep their last values after it ends, so the rules about them ask cohort_job_running.
groups:
  - name: cohort
    rules:
      - alert: CohortNoProgress
        # Tokens may still flow while no step ends, so the last step's age counts too.
        expr: |
          max without (state) (cohort_health{state="stuck"}) == 1
          or (
            time() - cohort_last_step_timestamp_seconds > clamp_min(10 * cohort_last_step_duration_seconds, 1800)
            and cohort_job_running == 1
            unless ignoring (phase, slot) cohort_phase{phase="evaluating"} == 1
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has stopped making progress. See its log, and whether workers are connected."

      - alert: CohortNoWorkers
        expr: cohort_jobs_without_workers > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A job on {{ $labels.instance }} has no rollout worker, and fails once --worker-wait is over."

      - alert: CohortJobFailed
        expr: time() - cohort_last_job_failure_timestamp_seconds < 900
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.instance }} has failed. See cohort jobs, or the learner's log."

      - alert: CohortDown
        expr: up{job="cohort"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: CohortLogProbGapGrowing
        # A window that begins before the job would hold the gap of the slot's last job.
        expr: |
          (
            avg_over_time(cohort_logprob_gap[10m]) > 0.05
            and avg_over_time(cohort_logprob_gap[10m]) > 1.5 * avg_over_time(cohort_logprob_gap[30m] offset 30m)
            unless time() - cohort_job_start_timestamp_seconds < 3600
            or avg_over_time(cohort_logprob_gap[10m]) > 0.2
            unless time() - cohort_job_start_timestamp_seconds < 600
          )
          and cohort_job_running == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sampler and learner are drifting apart. Lower max_staleness or learning_rate."

      - alert: CohortFlatRewards
        expr: avg_over_time(cohort_flat_groups_ratio[10m]) > 0.9 and cohort_job_running == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nearly every group's rewards are equal, so little is learned. Check the rewards and the rows' difficulty."

      - alert: CohortRewardErrors
        expr: increase(cohort_reward_function_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The reward {{ $labels.reward }} keeps failing. The learner's log has its error."

      - record: cohort:rank_seconds_per_token:mean10m
        expr: sum_over_time(cohort_rank_compute_seconds[10m]) / (sum_over_time(cohort_rank_tokens[10m]) > 0)

      - alert: CohortSlowRank
        # A rank with few tokens costs more for each, but holds nobody up.
        expr: |
          cohort:rank_seconds_per_token:mean10m
            > ignoring (rank) group_left 1.3 * min without (rank) (cohort:rank_seconds_per_token:mean10m)
          and avg_over_time(cohort_rank_compute_seconds[10m])
            > ignoring (rank) group_left avg without (rank) (avg_over_time(cohort_rank_compute_seconds[10m]))
          and ignoring (rank, slot) cohort_job_running == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The other ranks wait for rank {{ $labels.rank }}. Run cohort doctor on its machine."

      - alert: CohortDegradedLink
        # The gauge is absent while the link idles, and every process that sees a GPU reports it.
        expr: min by (gpu) (min_over_time(cohort_gpu_link_degraded[10m])) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The PCIe link of {{ $labels.gpu }} is slower than it should be. Run cohort doctor on its machine."

      - alert: CohortMemoryGrowing
        # Loading a model is one jump, so three windows in a row must each have risen by 256 MiB.
        expr: |
          min_over_time(cohort_host_memory_bytes[30m]) - min_over_time(cohort_host_memory_bytes[30m] offset 30m) > 2^28
          and min_over_time(cohort_host_memory_bytes[30m] offset 30m) - min_over_time(cohort_host_memory_bytes[30m] offset 1h) > 2^28
          and min_over_time(cohort_host_memory_bytes[30m] offset 1h) - min_over_time(cohort_host_memory_bytes[30m] offset 90m) > 2^28
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The host memory of {{ $labels.process }} has kept growing for 90 minutes."

      - alert: CohortGpuMemoryGrowing
        expr: |
          min_over_time(cohort_gpu_memory_bytes[30m]) - min_over_time(cohort_gpu_memory_bytes[30m] offset 30m) > 2^28
          and min_over_time(cohort_gpu_memory_bytes[30m] offset 30m) - min_over_time(cohort_gpu_memory_bytes[30m] offset 1h) > 2^28
          and min_over_time(cohort_gpu_memory_bytes[30m] offset 1h) - min_over_time(cohort_gpu_memory_bytes[30m] offset 90m) > 2^28
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The GPU memory of {{ $labels.process }} has kept growing for 90 minutes."
