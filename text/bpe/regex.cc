#include "text/bpe/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>

#include "runtime/base/status.h"

namespace cohort::bpe {
namespace {

std::string Describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// What Unicode 15 and 16 added. The tokenizers library knows these, and PCRE2 10.42 does not.
constexpr const char* kNewLetters =
    R"(\x{1C89}-\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3}\x{10D4A}-\x{10D65})"
    R"(\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}-\x{11240}\x{11380}-\x{11389}\x{1138B})"
    R"(\x{1138E}\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3}\x{11BC0}-\x{11BE0}\x{11F02})"
    R"(\x{11F04}-\x{11F10}\x{11F12}-\x{11F33}\x{1342F}\x{13441}-\x{13446}\x{13460}-\x{143FA})"
    R"(\x{16100}-\x{1611D}\x{16D40}-\x{16D6C}\x{18CFF}\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A})"
    R"(\x{1E030}-\x{1E06D}\x{1E4D0}-\x{1E4EB}\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739})"
    R"(\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr const char* kNewNumbers =
    R"(\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59})"
    R"(\x{16130}-\x{16139}\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1D2C0}-\x{1D2D3})"
    R"(\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";

std::string Translate(std::string_view part, bool in_class) {
  // PCRE2's \s takes U+180E too, which Oniguruma's does not.
  if (part == "\\s") return "\\p{White_Space}";
  if (part == "\\S") return "\\P{White_Space}";
  std::string members(part);
  if (part != "\\p{L}" && part != "\\p{N}") return members;
  members += part == "\\p{L}" ? kNewLetters : kNewNumbers;
  return in_class ? members : "[" + members + "]";
}

std::string FromOniguruma(std::string_view pattern) {
  std::string result;
  for (bool in_class = false; !pattern.empty();) {
    const size_t length = pattern.starts_with("\\p{") ? 5 : pattern.front() == '\\' ? 2 : 1;
    const std::string_view part = pattern.substr(0, length);
    in_class = part == "[" || (in_class && part != "]");
    result += Translate(part, in_class);
    pattern.remove_prefix(part.size());
  }
  return result;
}

struct Matcher {
  ~Matcher() {
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
  }

  pcre2_match_data* const data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* const context = pcre2_match_context_create(nullptr);
};

}  // namespace

absl::StatusOr<Regex> Regex::Compile(std::string_view pattern) {
  return Create(FromOniguruma(pattern), PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C);
}

absl::StatusOr<Regex> Regex::Literal(std::string_view text) {
  return Create(std::string(text), PCRE2_LITERAL);
}

absl::StatusOr<Regex> Regex::Create(const std::string& pattern, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* const code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) return InputError("the split pattern is not supported: ", Describe(error));
  // Where the system forbids writable code this fails, and PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  Regex regex;
  regex.code_.reset(code, pcre2_code_free);
  return regex;
}

absl::Status Regex::FindAll(std::string_view text, std::vector<std::string_view>& matches) const {
  thread_local const Matcher matcher;
  // The published patterns back over a run of spaces a few times at most.
  pcre2_set_match_limit(matcher.context, std::min<size_t>(100'000 + 16 * text.size(), UINT32_MAX));
  const PCRE2_SIZE* const span = pcre2_get_ovector_pointer(matcher.data);
  for (size_t at = 0; at < text.size(); at = span[1]) {
    // Checking the UTF-8 again for every word would take quadratic time.
    const int result =
        pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
                    PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, matcher.data, matcher.context);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) return InputError("the tokenizer's split pattern failed: ", Describe(result));
    matches.push_back(text.substr(span[0], span[1] - span[0]));
  }
  return absl::OkStatus();
}

}  // namespace cohort::bpe
