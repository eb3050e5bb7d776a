#!/bin/bash
# The whole recipe on a tiny model: forms, a warm start, GRPO, evaluation and export.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.deps/venv/bin/python}
cohort=${COHORT:-build/cohort}
job=examples/forms/job.yaml

[ -n "${PYTHON:-}" ] || tools/setup.sh test
"$python" examples/forms/make_forms.py runs/forms
"$python" examples/forms/make_model.py runs/forms/model
"$cohort" train examples/forms/sft.yaml
"$cohort" train "$job"
for rows in test swapped; do
  echo "== $rows.jsonl"
  "$cohort" eval "$job" --adapter runs/forms/tiny --set "eval.path=$PWD/runs/forms/$rows.jsonl"
done
[ -d runs/forms/merged ] || "$cohort" export runs/forms/tiny runs/forms/merged --merge
