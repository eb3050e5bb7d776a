#!/usr/bin/env bash
# Usage: tools/gpu_checks.sh [--out FOLDER] [--python PATH] [--seconds N] [--total N] [CHECK...]
# Runs the checks that need a GPU, after `make build-tests` or from a bundle's share/cohort. Without
# names these run, in half an hour at most: host, doctor, kernels, steps:math,forms, memcheck, jobs,
# and steps for the other workloads. slow-jobs, sanitizer, ops, sweep, trl and episodes run only if
# named. `steps` and `trl` take workloads. Each check is stopped at its own limit, or after --seconds,
# or when all have had --total, and does not hold up the next if it fails. The logs go into one
# archive in FOLDER (runs/gpu-checks). The jobs, steps, trl and episodes need a Python with
# requirements/test.txt. The exit code is 0 only if every check ran and passed.
# shellcheck disable=SC2317 # The checks are called by name.
set -uo pipefail
root=$(realpath "$(dirname "$0")/..")
build=$(realpath -m "${COHORT_BUILD:-$root/build}")
out=runs/gpu-checks
python=$root/.deps/venv/bin/python
[[ -x $python ]] || python=python3
seconds=
total=86400
usual=(host doctor kernels "steps:math,forms" memcheck jobs "steps:ragged,forms-sft,qwen3.5,mixture")
# In seconds. For steps and trl, that of each workload.
declare -A limits=([host]=60 [doctor]=90 [kernels]=210 [steps]=120 [memcheck]=240 [jobs]=480
  [slow-jobs]=3600 [sanitizer]=1800 [ops]=300 [sweep]=600 [trl]=600 [episodes]=600)
declare -A workloads=([steps]="math,forms,ragged,forms-sft,qwen3.5,mixture" [trl]="math,forms,forms-sft")
chosen=()

refuse() {
  echo "error: $*" >&2
  exit 2
}

while (($#)); do
  case $1 in
    -h | --help) sed -n '2,9s/^# //p' "$0" && exit ;;
    --out | --python | --seconds | --total)
      (($# > 1)) || refuse "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    *)
      [[ " ${!limits[*]} " == *" ${1%%:*} "* ]] ||
        refuse "there is no check '$1'. Choose from: ${!limits[*]}"
      [[ $1 != *:* || $1 =~ ^(steps|trl):[a-z0-9.,-]+$ ]] || refuse "'$1' is no check with workloads"
      chosen+=("$1${workloads[$1]:+:${workloads[$1]}}")
      ;;
  esac
  shift
done
((${#chosen[@]})) || chosen=("${usual[@]}")
[[ "${seconds:-1} $total" =~ ^[1-9][0-9]*\ [1-9][0-9]*$ ]] ||
  refuse "--seconds and --total need a whole number above 0"

# A bundle that has not been set up takes the wheels of --python.
check_host() {
  local versions torch setup=$root/../../bin/cohort-setup
  if [[ -x $setup && ! -e $root/../../lib/cohort/wheels ]]; then "$setup" "$python" || return; fi
  versions=$("$build/cohort" --version) || return
  echo "$versions"
  torch=$(sed -n 's/^torch==//p' "$root/requirements/runtime.txt")
  grep -qx "LibTorch $torch" <<<"$versions" || { echo "Cohort needs torch $torch." && return 1; }
  if grep -qx 'Arrow not found' <<<"$versions"; then
    echo "warning: without the pyarrow of requirements/runtime.txt, Parquet files cannot be read"
  fi
}

# All tests skip where CUDA sees no GPU, which must not count as passing. A few skip on any card.
kernel_tests() {
  local report=$scratch/gtest.json
  "$@" --gtest_brief=1 --gtest_output="json:$report" || return
  if ! grep -q '"result": "COMPLETED"' "$report"; then
    echo "Tests were skipped: CUDA sees no GPU."
    return 1
  fi
}

# Without this, the tests would take the simulated GPU and the benchmarks the CPU.
torch_sees_a_gpu() {
  "$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
}

check_doctor() {
  "$build/cohort" doctor | tee "$scratch/doctor" || return
  grep -Eq '^ *(ok|warn\w*) +kernels' "$scratch/doctor" || { echo "No kernel was checked." && false; }
}

check_kernels() { kernel_tests "$build/test/kernels_test" --gtest_filter='*/Gpu*'; }

sanitize() {
  local sanitizer tool status=0
  sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) || {
    echo "compute-sanitizer is not on PATH. It comes with the CUDA toolkit."
    return 1
  }
  for tool; do
    # Without LibTorch's cache each tensor is its own allocation, but no graph can be captured.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 kernel_tests \
      "$sanitizer" --tool "$tool" --error-exitcode 1 --kernel-name kns=cohort \
      "$build/test/kernels_test" --gtest_filter='*/GpuFloat:*/GpuBFloat16-GraphTest.*' || status=1
  done
  return "$status"
}

check_memcheck() { sanitize memcheck; }
check_sanitizer() { sanitize memcheck racecheck synccheck; }

check_jobs() {
  local program
  torch_sees_a_gpu || return
  program=$(realpath -s "$(command -v "$python")") || return
  (cd "$root" && COHORT_BUILD=$build "$program" -m pytest -v tests/gpu "$@" \
    --continue-on-collection-errors)
}

check_slow-jobs() { check_jobs -m slow; }

versus_trl() { torch_sees_a_gpu && "$python" "$root/bench/versus_trl.py" --cohort "$build/cohort" "$@"; }

# Each workload against its floor, from ceilings that are measured in the same run.
check_steps() { versus_trl "$@" --without-trl --profile; }
check_trl() { versus_trl "$@" --steps 1 --quick; }
check_sweep() { COHORT_BUILD=$build "$python" "$root/bench/concurrent_jobs.py" --device cuda:0; }
check_ops() { "$build/benchmark/kernels_benchmark" cuda --benchmark_out="$logs/kernels.json"; }
# It downloads SmolLM2.
check_episodes() { "$python" "$root/bench/episodes.py" --cohort "$build/cohort" -- --device cuda:0; }

[[ -x $build/test/kernels_test || ${chosen[0]} == host ]] ||
  refuse "$build/test/kernels_test is missing. Run make build-tests, or a bundle's cohort-setup."
gpus=$(nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>&1) ||
  refuse "nvidia-smi finds no GPU on this machine"
mkdir -p "$out" || exit 2
scratch=$(mktemp -d) || exit 2
name=gpu-checks-$(date +%Y%m%d-%H%M%S)
logs=$scratch/$name
archive=$(realpath "$out")/$name.tar.gz
mkdir "$logs"
pack() { tar -C "$scratch" -czf "$archive" "$name"; }
say() { tee -a "$logs/summary.txt"; }
trap 'pack; rm -rf "$scratch"' EXIT
say <<<"$gpus"

export root build logs scratch python PYTHONUNBUFFERED=1
mapfile -t functions < <(compgen -A function)
export -f "${functions[@]}"
failed=0
SECONDS=0
for check in "${chosen[@]}"; do
  began=$SECONDS
  if ((began >= total)); then
    printf '%-10s NOT RUN\n' "$check" | say
    failed=1
    continue
  fi
  read -ra words <<<"${check//[:,]/ }"
  limit=${seconds:-$((${limits[${words[0]}]} * (${#words[@]} > 1 ? ${#words[@]} - 1 : 1)))}
  log=$logs/${check//[:,]/-}.log
  # After an interrupt, pytest still reports the failures so far.
  timeout --signal INT --kill-after 10 $((limit < total - began ? limit : total - began)) \
    bash -uo pipefail -c "trap 'exit 130' INT; check_${words[*]}" >"$log" 2>&1
  case $? in
    0) verdict=passed ;;
    124 | 137) verdict=STOPPED failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  printf '%-10s %s in %d s\n' "$check" "$verdict" $((SECONDS - began)) | say
  {
    grep -E '^ *warn|[Ww]arning:|^Cohort, |^floor |^TRL.s best' "$log" | awk '!seen[$0]++' | head -n 20
    [[ $verdict == passed ]] || tail -n 12 "$log"
  } | cut -c1-200 | sed 's/^/    /' | say
  pack
  # Nothing else can run on the wrong torch.
  [[ $check != host || $verdict == passed ]] || total=0
done
echo "    The logs are in $archive"
exit "$failed"
