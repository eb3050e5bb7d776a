#!/usr/bin/env bash
# Usage: tools/fuzz.sh [SECONDS [PARSER...]]
# Runs libFuzzer under AddressSanitizer on each parser in turn, for 600 s each by default. Needs
# Debian's clang and libclang-rt-dev. The corpus grows in build-fuzz/, where a finding is left too.
set -euo pipefail
cd "$(dirname "$0")/.."
seconds=${1:-600}
parsers=("${@:2}")
((${#parsers[@]})) || mapfile -t parsers < <(ls tests/fuzz/seeds)

# Only the parsers are compiled again, each folder as one file. They take the place of their copies
# in the usual libraries.
[[ -x build/cohort ]] || make build
units=build-fuzz/units
rm -rf "$units"
mkdir -p "$units"
for source in text/*.cc text/*/*.cc model/weights/safetensors*.cc job/file/*.cc \
  data/{example,conversation}.cc data/readers/{csv_reader,json_reader,text_file}.cc \
  runtime/base/{json,strings,text_encoding}.cc tests/fuzz/{fuzzer,parsers}.cc; do
  echo "#include \"$source\"" >>"$units/$(basename "$(dirname "$source")").cc"
done
sanitize=-fsanitize=address,fuzzer
# shellcheck disable=SC2086
find "$units" -name '*.cc' | xargs -P "${JOBS:-$(nproc)}" -I{} \
  ccache clang++ -std=c++20 ${CXXFLAGS:--O1} -gline-tables-only -w $sanitize -DNDEBUG \
  -D_GLIBCXX_ASSERTIONS -I. -isystem build/generated -isystem .deps/include -c {} -o {}.o
clang++ $sanitize -o build-fuzz/fuzzer "$units"/*.o -Wl,--copy-dt-needed-entries \
  -Wl,-rpath,"$PWD/build/lib/cohort:$PWD/.deps/site/torch/lib" \
  build/lib/cohort/libcohort_{data,job,model,text,runtime}.so

# nlohmann's ordered_map ends in an empty member, which takes room under clang but not under GCC.
export ASAN_OPTIONS=new_delete_type_mismatch=0
for parser in "${parsers[@]}"; do
  mkdir -p "build-fuzz/corpus/$parser"
  echo "== $parser"
  COHORT_FUZZ_PARSER=$parser build-fuzz/fuzzer -max_total_time="$seconds" -timeout=60 \
    -rss_limit_mb=4096 -print_final_stats=1 -verbosity=0 -print_funcs=0 \
    -artifact_prefix="build-fuzz/$parser-" "build-fuzz/corpus/$parser" "tests/fuzz/seeds/$parser"
done
