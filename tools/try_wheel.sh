#!/usr/bin/env bash
# Installs Cohort as a user would, in a new environment outside the checkout, and trains the
# quickstart with nothing else on the PATH.
# Usage: tools/try_wheel.sh WHEEL, or tools/try_wheel.sh git+file://$PWD
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
python3 -m venv "$folder/env"
path=$folder/env/bin
[[ $1 == *.whl ]] || path+=:$PATH # A build needs the compiler.
PATH=$path "$folder/env/bin/pip" install --quiet "$1"
cp -r "$(dirname "$0")/../examples/quickstart" "$folder"
cd "$folder"
PATH=$folder/env/bin cohort train quickstart/job.yaml --set output_dir=out
form=$'item: bucket\ncolor: green\norder: 969\ncity: Turin\nWhat is the city?'
PATH=$folder/env/bin cohort chat quickstart/out "$form" | grep -w Turin
