#pragma once

#include <string>
#include <string_view>

// Byte-level vocabularies write each of the 256 bytes as one visible character, such as Ġ for a
// space.
namespace cohort::bpe {

void AppendVisible(std::string_view bytes, std::string& text);

// The inverse. A token with a character outside the alphabet is appended as it stands.
void AppendBytes(std::string_view token, std::string& bytes);

}  // namespace cohort::bpe
