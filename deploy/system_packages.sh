#!/usr/bin/env bash
# Prints the Debian packages whose libraries an installed Cohort links against.
# Usage: deploy/system_packages.sh PREFIX, on the machine that built it.
set -euo pipefail

objdump -p "$1/bin/cohort" "$1"/lib/cohort/*.so | awk '$1 == "NEEDED" {print $2}' | sort -u |
  while read -r name; do
    library=/usr/lib/$(uname -m)-linux-gnu/$name
    # The rest are Cohort's own, or come from the wheels.
    if [[ -e $library && ! $name =~ ^lib(cudart|cupti|nccl|arrow|parquet|torch|c10) ]]; then
      echo "*-linux-gnu/$name"
    fi
  done | xargs dpkg-query --search | cut -d: -f1 | sort -u
