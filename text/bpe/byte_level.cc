#include "text/bpe/byte_level.h"

#include <array>
#include <cstdint>

#include "text/unicode/unicode.h"

namespace cohort::bpe {
namespace {

struct Alphabet {
  std::array<char32_t, 256> characters;
  std::array<int16_t, 256 + 68> bytes;  // -1 outside the alphabet.
};

// A byte that is visible in Latin-1 stands for itself, and the other 68 follow from U+0100.
constexpr Alphabet kAlphabet = [] {
  Alphabet alphabet{};
  alphabet.bytes.fill(-1);
  char32_t next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    alphabet.characters[byte] = visible ? byte : next++;
    alphabet.bytes[alphabet.characters[byte]] = byte;
  }
  return alphabet;
}();

}  // namespace

void AppendVisible(std::string_view bytes, std::string& text) {
  for (const unsigned char byte : bytes) {
    const char32_t character = kAlphabet.characters[byte];
    if (character < 0x80) {
      text += static_cast<char>(character);
    } else {
      unicode::Append(character, text);
    }
  }
}

void AppendBytes(std::string_view token, std::string& bytes) {
  const size_t start = bytes.size();
  for (size_t at = 0; at < token.size();) {
    const char32_t character = unicode::Next(token, at);
    if (character >= kAlphabet.bytes.size() || kAlphabet.bytes[character] < 0) {
      bytes.resize(start);
      bytes += token;
      return;
    }
    bytes += static_cast<char>(kAlphabet.bytes[character]);
  }
}

}  // namespace cohort::bpe
