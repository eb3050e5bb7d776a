#include "model/text/bpe/regex.h"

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

// PCRE2's \s takes U+180E too, which Oniguruma's does not.
std::string FromOniguruma(std::string_view pattern) {
  std::string result;
  for (size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] != '\\') {
      result += pattern[at];
      continue;
    }
    const std::string_view escape = pattern.substr(at++, 2);
    result += escape == "\\s" ? "\\p{White_Space}" : escape == "\\S" ? "\\P{White_Space}" : escape;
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
