#!/usr/bin/env bash
# Installs what Cohort needs: Debian or Ubuntu packages, and wheels under .deps/.
# Usage: tools/setup.sh [build|test]. It does nothing when all is in place.
set -euo pipefail
cd "$(dirname "$0")/.."
level=${1:-build}
deps=$PWD/.deps

install_system_packages() {
  local lists=(requirements/apt.txt) missing=() offered=() sudo=() package
  [[ $level == test ]] && lists+=(requirements/apt-test.txt)
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu: install the equivalents of ${lists[*]} yourself." >&2
    return
  fi
  while read -r package; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done < <(cat "${lists[@]}")
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  for package in "${missing[@]}"; do
    # Ubuntu has Chromium only as a snap.
    if grep -qxF "$package" requirements/apt.txt || [[ $(apt-cache show "$package" 2>/dev/null) ]]; then
      offered+=("$package")
    else
      echo "This system offers no $package, so the tests that need it will skip." >&2
    fi
  done
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${offered[@]}"
}

install_wheels() {
  local stamp=$deps/$level.installed wanted
  wanted=$(cat requirements/{runtime,build,"$level"}.txt | sha256sum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  [[ -x $deps/venv/bin/pip ]] || python3 -m venv "$deps/venv"
  "$deps/venv/bin/pip" install --no-compile -r "requirements/$level.txt"
  echo "$wanted" >"$stamp"
}

# Gives the wheels the fixed paths that cmake/Wheels.cmake expects.
link_wheels() {
  [[ -e $deps/cuda/lib64/libcudart.so ]] && return
  local name
  ln -sfnr "$("$deps/venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')" "$deps/site"
  # LibTorch's include folder also holds Protobuf 3.13, which would shadow the system's.
  mkdir -p "$deps/include"
  for name in ATen c10 caffe2 torch fmt; do
    ln -sfn "../site/torch/include/$name" "$deps/include/$name"
  done
  for name in arrow parquet; do ln -sfn "../site/pyarrow/include/$name" "$deps/include/$name"; done
  # nvcc wants a toolkit's layout, which the wheels miss by two names.
  ln -sfn site/nvidia/cu13 "$deps/cuda"
  ln -sfn lib "$deps/cuda/lib64"
  ln -sfn libcudart.so.13 "$deps/cuda/lib/libcudart.so"
}

# The programs that check deploy/ and the API, which Debian does not package.
install_conda_programs() {
  local stamp=$deps/conda.installed list=requirements/conda-test.txt conda
  cmp -s "$list" "$stamp" && return
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Without micromamba, tests look on the PATH for the programs in $list, or skip." >&2
    return
  fi
  rm -rf "$deps/conda"
  "$conda" create -y -q -p "$deps/conda" -c conda-forge --override-channels --file "$list"
  cp "$list" "$stamp"
}

install_system_packages
mkdir -p "$deps"
install_wheels
link_wheels
if [[ $level == test ]]; then install_conda_programs; fi
