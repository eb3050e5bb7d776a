#!/usr/bin/env bash
# Usage: tools/gpu_checks.sh [--out FOLDER] [--python PATH] [--seconds N] [CHECK...]
# Runs the checks that need a GPU, after `make build-tests` or from a bundle's share/cohort. Without
# names all run, the most telling first: kernels, jobs, sanitizer, steps, ways, ops, trl, doctor and
# episodes. Each leaves a log in FOLDER (runs/gpu-checks), is stopped after N seconds (1800), and
# does not hold up the next if it fails. `jobs`, `steps`, `trl` and `episodes` need a Python with
# requirements/test.txt. The exit code is 0 only if every check ran and passed.
# shellcheck disable=SC2317 # The checks are called by name.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath -m "${COHORT_BUILD:-$root/build}")
out=runs/gpu-checks
python=$root/.deps/venv/bin/python
[[ -x $python ]] || python=python3
seconds=1800
all=(kernels jobs sanitizer steps ways ops trl doctor episodes)
chosen=()

refuse() {
  echo "error: $*" >&2
  exit 2
}

while (($#)); do
  case $1 in
    -h | --help) sed -n '2,7s/^# //p' "$0" && exit ;;
    --out | --python | --seconds)
      (($# > 1)) || refuse "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    *)
      [[ " ${all[*]} " == *" $1 "* ]] || refuse "there is no check '$1'. Choose from: ${all[*]}"
      chosen+=("$1")
      ;;
  esac
  shift
done
((${#chosen[@]})) || chosen=("${all[@]}")

[[ $seconds =~ ^[1-9][0-9]*$ ]] || refuse "--seconds needs a whole number above 0"
for program in cohort test/kernels_test benchmark/kernels_benchmark; do
  [[ -x $build/$program ]] || refuse "$build/$program is missing. Run make build-tests."
done

# The tests skip where CUDA sees no GPU, which must not count as passing.
kernel_tests() {
  local report=$out/gtest.json
  "$@" --gtest_brief=1 --gtest_output="json:$report" || return
  if grep -q '"result": "SKIPPED"' "$report" || ! grep -q '"result": "COMPLETED"' "$report"; then
    echo "Tests were skipped: CUDA sees no GPU."
    return 1
  fi
}

check_doctor() { "$build/cohort" doctor; }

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
  program=$(realpath -s "$(command -v "$python")") || return
  (cd "$root" && COHORT_BUILD=$build COHORT_REHEARSE='' "$program" -m pytest tests/gpu)
}

versus_trl() { "$python" "$root/bench/versus_trl.py" --cohort "$build/cohort" "$@"; }

# Each workload against its floor, from ceilings that are measured in the same run.
check_steps() {
  local workload status=0
  for workload in math forms ragged forms-sft qwen3.5 mixture; do
    versus_trl "$workload" --without-trl || status=1
  done
  "$build/cohort" bench forms --set load_in_4bit=true --device cuda:0 --warmup 1 --steps 2 || status=1
  COHORT_BUILD=$build "$python" "$root/bench/concurrent_jobs.py" --device cuda:0 || status=1
  return "$status"
}

# The default way, twice for its noise, and then each other way that COHORT_TUNING offers.
time_way() {
  printf '%-8s %-16s ' "$2" "${1:-default}"
  COHORT_TUNING=$1 "$build/cohort" bench "${@:2}" --device cuda:0 --warmup 1 --steps 2 \
    --json 2>>"$out/ways.errors" || { echo FAILED && false; }
}

check_ways() {
  local workload way prompts status=0
  for workload in math forms; do
    for way in '' '' lora=separate lora=appended attention=flash attention=own decode_steps={1,16}; do
      time_way "$way" "$workload" || status=1
    done
  done
  time_way keep_prompts=always math || status=1
  time_way keep_prompts=never forms || status=1
  for way in '' experts=separate; do time_way "$way" mixture || status=1; done
  for prompts in 8 32; do
    for way in quantized={never,wide}; do
      time_way "$way" math --set load_in_4bit=true --set prompts_per_step="$prompts" || status=1
    done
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
  local workload status=0
  for workload in math forms forms-sft; do versus_trl "$workload" --steps 1 || status=1; done
  return "$status"
}

gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1) ||
  refuse "nvidia-smi finds no GPU on this machine"
mkdir -p "$out" || exit 2
out=$(realpath "$out")
echo "$gpus" | tee "$out/gpus.txt"

export root build out python
export -f kernel_tests versus_trl time_way "${all[@]/#/check_}"
failed=0
for check in "${chosen[@]}"; do
  SECONDS=0
  timeout --kill-after 10 "$seconds" bash -uo pipefail -c "check_$check" >"$out/$check.log" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict=STOPPED failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  printf '%-10s %s in %d s, see %s\n' "$check" "$verdict" "$SECONDS" "$out/$check.log"
done
exit "$failed"
