# For `promtool test rules`. Each case has look-alikes that must not fire beside those that must.
rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: no progress
    interval: 1m
    input_series:
      - {series: 'cohort_health{instance="stuck", state="stuck"}', values: 0x30 1x30}
      - {series: 'cohort_health{instance="fine", state="stuck"}', values: 0x60}
      - {series: 'cohort_last_step_timestamp_seconds{instance="fine"}', values: 0+60x60}
      - {series: 'cohort_last_step_timestamp_seconds{instance="bad"}', values: 0x60}
      - {series: 'cohort_last_step_timestamp_seconds{instance="done"}', values: 0x60}
      - {series: 'cohort_last_step_timestamp_seconds{instance="evaluating"}', values: 0x60}
      - {series: 'cohort_last_step_duration_seconds{instance="fine"}', values: 5x60}
      - {series: 'cohort_last_step_duration_seconds{instance="bad"}', values: 5x60}
      - {series: 'cohort_last_step_duration_seconds{instance="done"}', values: 5x60}
      - {series: 'cohort_last_step_duration_seconds{instance="evaluating"}', values: 5x60}
      - {series: 'cohort_job_running{instance="fine"}', values: 1x60}
      - {series: 'cohort_job_running{instance="bad"}', values: 1x60}
      - {series: 'cohort_job_running{instance="done"}', values: 0x60}
      - {series: 'cohort_job_running{instance="evaluating"}', values: 1x60}
      - {series: 'cohort_phase{instance="evaluating", phase="evaluating"}', values: 1x60}
      - {series: 'cohort_last_step_timestamp_seconds{instance="evaluating", slot="1"}', values: 0x60}
      - {series: 'cohort_last_step_duration_seconds{instance="evaluating", slot="1"}', values: 5x60}
      - {series: 'cohort_job_running{instance="evaluating", slot="1"}', values: 1x60}
      - {series: 'cohort_jobs_without_workers{instance="bad"}', values: 1x60}
      - {series: 'cohort_jobs_without_workers{instance="fine"}', values: 0x37 1x22}
      - {series: 'cohort_last_job_failure_timestamp_seconds{instance="bad"}', values: _x36 2160x23}
      - {series: 'cohort_last_job_failure_timestamp_seconds{instance="done"}', values: _x6 360x53}
      - {series: 'up{job="cohort", instance="bad"}', values: 0x60}
      - {series: 'up{job="cohort", instance="fine"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="CohortNoProgress", instance="stuck"}', value: 1}
          - {labels: '{alertname="CohortNoProgress", instance="bad"}', value: 1}
          - {labels: '{alertname="CohortNoWorkers", instance="bad"}', value: 1}
          - {labels: '{alertname="CohortJobFailed", instance="bad"}', value: 1}
          - {labels: '{alertname="CohortDown", instance="bad"}', value: 1}

  - name: learning signal
    interval: 1m
    input_series:
      - {series: 'cohort_logprob_gap{instance="bad"}', values: 0.02x60 0.02+0.003x30}
      - {series: 'cohort_logprob_gap{instance="steady"}', values: 0.06x90}
      - {series: 'cohort_logprob_gap{instance="small"}', values: 0.001+0.0002x90}
      - {series: 'cohort_logprob_gap{instance="done"}', values: 0.5x90}
      - {series: 'cohort_logprob_gap{instance="next"}', values: 1.3x82 0.001x7}
      - {series: 'cohort_job_running{instance="next"}', values: 0x82 1x7}
      - {series: 'cohort_job_start_timestamp_seconds{instance="next"}', values: 0x82 4980x7}
      - {series: 'cohort_flat_groups_ratio{instance="bad"}', values: 1x90}
      - {series: 'cohort_flat_groups_ratio{instance="steady"}', values: 0.6x90}
      - {series: 'cohort_flat_groups_ratio{instance="done"}', values: 1x90}
      - {series: 'cohort_reward_function_errors_total{instance="bad", reward="judge"}', values: 0+3x90}
      - {series: 'cohort_reward_function_errors_total{instance="steady", reward="judge"}', values: 0x85 9x5}
      - {series: 'cohort_job_running{instance="bad"}', values: 1x90}
      - {series: 'cohort_job_running{instance="steady"}', values: 1x90}
      - {series: 'cohort_job_running{instance="small"}', values: 1x90}
      - {series: 'cohort_job_running{instance="done"}', values: 0x90}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 89m
        exp_samples:
          - {labels: '{alertname="CohortLogProbGapGrowing", instance="bad"}', value: 1}
          - {labels: '{alertname="CohortFlatRewards", instance="bad"}', value: 1}
          - {labels: '{alertname="CohortRewardErrors", instance="bad"}', value: 1}

  - name: ranks and links
    interval: 1m
    input_series:
      # Rank 1 is slow. Rank 2 has little to do, and rank 3 nothing.
      - {series: 'cohort_rank_tokens{rank="0"}', values: 1000x30}
      - {series: 'cohort_rank_tokens{rank="1"}', values: 1000x30}
      - {series: 'cohort_rank_tokens{rank="2"}', values: 10x30}
      - {series: 'cohort_rank_tokens{rank="3"}', values: 0x30}
      - {series: 'cohort_rank_compute_seconds{rank="0"}', values: 2x30}
      - {series: 'cohort_rank_compute_seconds{rank="1"}', values: 3x30}
      - {series: 'cohort_rank_compute_seconds{rank="2"}', values: 0.2x30}
      - {series: 'cohort_rank_compute_seconds{rank="3"}', values: 0.01x30}
      - {series: cohort_job_running, values: 1x30}
      - {series: 'cohort_gpu_link_degraded{gpu="bad"}', values: 1x20 stale _x9}
      - {series: 'cohort_gpu_link_degraded{gpu="blip"}', values: 0x20 1 0x9}
    promql_expr_test:
      - expr: count by (alertname, rank, gpu) (ALERTS{alertstate="firing"})
        eval_time: 28m
        exp_samples:
          - {labels: '{alertname="CohortSlowRank", rank="1"}', value: 1}
          - {labels: '{alertname="CohortDegradedLink", gpu="bad"}', value: 1}

  - name: memory
    interval: 1m
    input_series:
      - {series: 'cohort_host_memory_bytes{process="bad"}', values: 4000000000+20000000x150}
      - {series: 'cohort_host_memory_bytes{process="loaded"}', values: 1000000000x100 9000000000x50}
      - {series: 'cohort_gpu_memory_bytes{process="bad"}', values: 4000000000+20000000x150}
      - {series: 'cohort_gpu_memory_bytes{process="loaded"}', values: 1000000000x100 9000000000x50}
    promql_expr_test:
      - expr: count by (alertname, process) (ALERTS{alertstate="firing"})
        eval_time: 149m
        exp_samples:
          - {labels: '{alertname="CohortMemoryGrowing", process="bad"}', value: 1}
          - {labels: '{alertname="CohortGpuMemoryGrowing", process="bad"}', value: 1}
