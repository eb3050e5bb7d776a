#!/usr/bin/env bash
# Usage: tools/gpu_checks.sh [--out FOLDER] [--python PATH] [CHECK...]
# Runs the checks that need a GPU, after `make build-tests` or from a bundle's share/cohort.
# The checks are doctor, kernels, sanitizer, jobs and benchmarks; without names, all of them run.
# Each leaves a log in FOLDER (runs/gpu-checks). `jobs` needs a Python with requirements/test.txt.
# The exit code is 0 only if every check ran and passed.
# shellcheck disable=SC2317 # The checks are called by name.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath -m "${COHORT_BUILD:-$root/build}")
out=runs/gpu-checks
python=$root/.deps/venv/bin/python
[[ -x $python ]] || python=python3
all=(doctor kernels sanitizer jobs benchmarks)
chosen=()

refuse() {
  echo "error: $*" >&2
  exit 2
}

while (($#)); do
  case $1 in
    -h | --help) sed -n '2,6s/^# //p' "$0" && exit ;;
    --out | --python)
      (($# > 1)) || refuse "$1 needs a value"
      if [[ $1 == --out ]]; then out=$2; else python=$2; fi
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

check_benchmarks() {
  local workload status=0
  "$build/benchmark/kernels_benchmark" cuda --benchmark_out="$out/kernels.json" || status=1
  bench() {
    "$build/cohort" bench "${@:2}" --device cuda --json | tee "$out/$1.json" || status=1
  }
  for workload in math ragged forms; do bench "$workload" "$workload" --learners 1 --workers 0; done
  bench math-two-processes math --learner-gpus 0 --rollout-gpus 0
  return "$status"
}

gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1) ||
  refuse "nvidia-smi finds no GPU on this machine"
mkdir -p "$out" || exit 2
out=$(realpath "$out")
echo "$gpus" | tee "$out/gpus.txt"

failed=0
for check in "${chosen[@]}"; do
  SECONDS=0
  if "check_$check" >"$out/$check.log" 2>&1; then verdict=passed; else verdict=FAILED failed=1; fi
  printf '%-10s %s in %d s, see %s\n' "$check" "$verdict" "$SECONDS" "$out/$check.log"
done
exit "$failed"
