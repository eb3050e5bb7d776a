// libFuzzer's entry point, for the parser that COHORT_FUZZ_PARSER names. See tools/fuzz.sh.

#include <cstdint>
#include <cstdlib>

#include "tests/fuzz/parsers.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const cohort::Feed feed = cohort::Parsers().at(std::getenv("COHORT_FUZZ_PARSER"));
  feed({reinterpret_cast<const char*>(data), size});
  return 0;
}
