#!/usr/bin/env bash
# Trains one job on several nodes, with a process for each GPU:
#   sbatch [--nodes=N] train.sbatch JOB.yaml [--set KEY=VALUE]...
# Every node must see `cohort` and the job's folder. Submitted again, the job resumes.
#
#   LEARNERS        how many of the tasks learn; the rest generate. `cohort doctor JOB.yaml` advises
#   LEARNER_FLAGS   more flags for rank 0, such as --model-dir=/models
#   PORT            the first of three ports on the first node
#
#SBATCH --job-name=cohort
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
set -euo pipefail

job=$(realpath -e -- "${1:?name the job file}")
shift
export LEARNERS=${LEARNERS:-$((SLURM_NTASKS / 2))}
if ((LEARNERS < 1 || LEARNERS >= SLURM_NTASKS)); then
  echo "LEARNERS is $LEARNERS, but the $SLURM_NTASKS tasks must hold a learner and a worker." >&2
  exit 2
fi
export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 4000 * 3))}
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((PORT + 2))
cd "$(dirname "$job")"

# Other users can reach these nodes, so each run has its own token and certificate. The ranks also
# know each other by that token. Only the certificate leaves the first node as a file.
PRIVATE=$(mktemp -d)
COHORT_TLS_CA=$(mktemp "$PWD/.cohort-certificate-XXXXXX")
trap 'rm -rf "$PRIVATE" "$COHORT_TLS_CA"' EXIT
COHORT_TOKEN=${COHORT_TOKEN:-$(openssl rand -hex 32)}
export PRIVATE COHORT_TLS_CA COHORT_TOKEN COHORT_SERVER=$MASTER_ADDR:$PORT
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=cohort \
  -addext "subjectAltName=DNS:$MASTER_ADDR,IP:127.0.0.1" \
  -keyout "$PRIVATE/key.pem" -out "$COHORT_TLS_CA" 2>/dev/null

# srun does not inherit --cpus-per-task.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  cohort doctor

# shellcheck disable=SC2317  # srun calls it.
task() {
  if ((SLURM_PROCID >= LEARNERS)); then
    # The job outlives a worker, so neither its failure nor a signal may end the step.
    trap : TERM
    cohort rollout --learner="$COHORT_SERVER" || true
  elif ((SLURM_PROCID > 0)); then
    exec cohort learner --world-size="$LEARNERS"
  else
    # shellcheck disable=SC2086  # LEARNER_FLAGS holds several words.
    exec cohort learner --world-size="$LEARNERS" \
      --listen="0.0.0.0:$PORT" --http="0.0.0.0:$((PORT + 1))" --advertise="$MASTER_ADDR" \
      --tls-cert="$COHORT_TLS_CA" --tls-key="$PRIVATE/key.pem" \
      --state-dir="$PRIVATE/state" --data-root="$PWD" \
      --allow-python-rewards --allow-private-hub ${LEARNER_FLAGS:-}
  fi
}
export -f task
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c task &
step=$!

until cohort jobs --timeout=5 &>/dev/null; do
  kill -0 "$step" 2>/dev/null || { wait "$step" && exit 1; exit; }
  sleep 1
done
# The service would give each submission a new folder, so name the one that `cohort train` uses.
own_folder='"output_dir": ?"[^"]*/runs/job-[0-9a-f]{12}"'
if [[ $(cohort validate --json "$job" "$@" 2>/dev/null) =~ $own_folder ]]; then
  name=${job##*/}
  set -- "$@" --set "output_dir=runs/${name%.*}"
fi
code=0
{ id=$(cohort submit "$job" "$@") && cohort watch "$id" --reconnect=30; } || code=$?
echo "The job ended with code $code. Stopping its tasks." >&2
scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true
wait "$step" || true
exit "$code"
