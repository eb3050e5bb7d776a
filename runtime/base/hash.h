#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace cohort {

// XXH3. Fast and the same in every release, but no defence against a forger.
uint64_t Checksum(const void* data, size_t size, uint64_t seed = 0);
inline uint64_t Checksum(absl::string_view bytes) { return Checksum(bytes.data(), bytes.size()); }

// Hexadecimal digits from the system's secure generator, for ids and secrets.
std::string RandomHex(int bytes);

}  // namespace cohort
