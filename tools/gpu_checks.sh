#!/usr/bin/env bash
# Usage: tools/gpu_checks.sh [--out FOLDER] [--python PATH] [--seconds N] [--total N] [CHECK...]
# Runs the checks that need a GPU, after `make build-tests` or from a bundle's share/cohort. Without
# names these run, the most telling first: kernels, jobs, steps, sanitizer, ops, doctor, ways, sweep
# and trl. `episodes` runs only if named. `steps`, `ways` and `trl` take workloads, as steps:math,forms.
# Each leaves a log in FOLDER (runs/gpu-checks), is stopped after --seconds (1800) or when all have
# had --total, and does not hold up the next if it fails. `jobs`, `steps`, `trl` and `episodes` need a
# Python with requirements/test.txt. The exit code is 0 only if every check ran and passed.
# shellcheck disable=SC2317 # The checks are called by name.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath -m "${COHORT_BUILD:-$root/build}")
out=runs/gpu-checks
python=$root/.deps/venv/bin/python
[[ -x $python ]] || python=python3
seconds=1800
total=86400
usual=(kernels jobs steps sanitizer ops doctor ways sweep trl)
all=("${usual[@]}" episodes)
chosen=()

refuse() {
  echo "error: $*" >&2
  exit 2
}

while (($#)); do
  case $1 in
    -h | --help) sed -n '2,8s/^# //p' "$0" && exit ;;
    --out | --python | --seconds | --total)
      (($# > 1)) || refuse "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    *)
      [[ " ${all[*]} " == *" ${1%%:*} "* ]] || refuse "there is no check '$1'. Choose from: ${all[*]}"
      [[ $1 != *:* || $1 =~ ^(steps|ways|trl):[a-z0-9.,-]+$ ]] || refuse "'$1' is no check with workloads"
      chosen+=("$1")
      ;;
  esac
  shift
done
((${#chosen[@]})) || chosen=("${usual[@]}")

[[ "$seconds $total" =~ ^[1-9][0-9]*\ [1-9][0-9]*$ ]] ||
  refuse "--seconds and --total need a whole number above 0"
for program in cohort test/kernels_test benchmark/kernels_benchmark; do
  [[ -x $build/$program ]] || refuse "$build/$program is missing. Run make build-tests."
done

# All tests skip where CUDA sees no GPU, which must not count as passing. A few skip on any card.
kernel_tests() {
  local report=$scratch/gtest.json
  "$@" --gtest_brief=1 --gtest_output="json:$report" || return
  if ! grep -q '"result": "COMPLETED"' "$report"; then
    echo "Tests were skipped: CUDA sees no GPU."
    return 1
  fi
}

# Without this, the tests would skip and the benchmarks would take the CPU.
torch_sees_a_gpu() {
  "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
}

check_doctor() {
  "$build/cohort" doctor | tee "$scratch/doctor" || return
  grep -Eq '^ *ok +kernels' "$scratch/doctor" || { echo "No kernel was checked." && false; }
}

check_kernels() { kernel_tests "$build/test/kernels_test" --gtest_filter='*/Gpu*'; }

check_sanitizer() {
  local sanitizer tool status=0
  sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) || {
    echo "compute-sanitizer is not on PATH. It comes with the CUDA toolkit."
    return 1
  }
  for tool in memcheck racecheck synccheck; do
    # Without LibTorch's cache each tensor is its own allocation, but no graph can be captured.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 kernel_tests \
      "$sanitizer" --tool "$tool" --error-exitcode 1 --kernel-name kns=cohort \
      "$build/test/kernels_test" --gtest_filter='*/GpuFloat:*/GpuBFloat16-GraphTest.*' || status=1
  done
  return "$status"
}

check_jobs() {
  local program
  torch_sees_a_gpu || return
  program=$(realpath -s "$(command -v "$python")") || return
  (cd "$root" && COHORT_BUILD=$build COHORT_REHEARSE='' "$program" -m pytest -v tests/gpu \
    --continue-on-collection-errors)
}

versus_trl() { torch_sees_a_gpu && "$python" "$root/bench/versus_trl.py" --cohort "$build/cohort" "$@"; }

# Each workload against its floor, from ceilings that are measured in the same run.
check_steps() {
  (($#)) || set -- math forms ragged forms-sft qwen3.5 mixture
  versus_trl "$@" --without-trl
}

check_sweep() { COHORT_BUILD=$build "$python" "$root/bench/concurrent_jobs.py" --device cuda:0; }

time_way() {
  printf '%-8s %-20s %s ' "$2" "${1:-default}" "${*:3}"
  COHORT_TUNING=$1 "$build/cohort" bench "${@:2}" --device cuda:0 --warmup 1 --steps 2 \
    --json 2>"$scratch/errors" || { echo FAILED && tail -n 5 "$scratch/errors" && false; }
}

# The default way, twice for its noise, and then each other way that COHORT_TUNING offers.
check_ways() {
  local workload way ways prompts status=0
  (($#)) || set -- math forms mixture 4bit
  for workload; do
    ways=('' '' lora={separate,appended} attention={flash,own} decode_steps={1,16})
    case $workload in
      math) ways+=(keep_prompts=always) ;;
      forms) ways+=(keep_prompts=never) ;;
      mixture) ways=('' experts=separate) ;;
      4bit)
        ways=()
        time_way '' forms --set load_in_4bit=true || status=1
        for prompts in 8 32; do
          for way in quantized={never,wide}; do
            time_way "$way" math --set load_in_4bit=true --set prompts_per_step="$prompts" || status=1
          done
        done
        ;;
    esac
    for way in "${ways[@]}"; do time_way "$way" "$workload" || status=1; done
  done
  return "$status"
}

check_ops() {
  local way status=0
  "$build/benchmark/kernels_benchmark" cuda --benchmark_out="$out/kernels.json" || status=1
  for way in flash own; do
    echo "attention=$way"
    COHORT_TUNING=attention=$way "$build/benchmark/kernels_benchmark" cuda \
      --benchmark_filter=packed_attention || status=1
  done
  return "$status"
}

# It downloads SmolLM2.
check_episodes() { "$python" "$root/bench/episodes.py" --cohort "$build/cohort" -- --device cuda:0; }

check_trl() {
  (($#)) || set -- math forms forms-sft
  versus_trl "$@" --steps 1 --quick
}

gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1) ||
  refuse "nvidia-smi finds no GPU on this machine"
mkdir -p "$out" || exit 2
out=$(realpath "$out")
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
echo "$gpus"

export root build out scratch python PYTHONUNBUFFERED=1
export -f kernel_tests torch_sees_a_gpu versus_trl time_way "${all[@]/#/check_}"
failed=0
SECONDS=0
for check in "${chosen[@]}"; do
  began=$SECONDS
  if ((began >= total)); then
    printf '%-10s NOT RUN\n' "$check"
    failed=1
    continue
  fi
  log=$out/${check//[:,]/-}.log
  echo "$gpus" >"$log"
  # After an interrupt, pytest still reports the failures so far.
  timeout --signal INT --kill-after 10 $((seconds < total - began ? seconds : total - began)) \
    bash -uo pipefail -c "trap 'exit 130' INT; check_${check//[:,]/ }" >>"$log" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict=STOPPED failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  printf '%-10s %s in %d s, see %s\n' "$check" "$verdict" $((SECONDS - began)) "$log"
  [[ $verdict == passed ]] || tail -n 12 "$log" | cut -c1-160 | sed 's/^/    /'
done
exit "$failed"
