#include "runtime/base/hash.h"

#include <openssl/rand.h>
#include <xxhash.h>

#include "absl/strings/escaping.h"
#include "runtime/base/status.h"

namespace cohort {

uint64_t Checksum(const void* data, size_t size, uint64_t seed) {
  return XXH3_64bits_withSeed(data, size, seed);
}

std::string RandomHex(int bytes) {
  std::string random(bytes, '\0');
  COHORT_CHECK(RAND_bytes(reinterpret_cast<unsigned char*>(random.data()), bytes) == 1);
  return absl::BytesToHexString(random);
}

}  // namespace cohort
