#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "runtime/base/json_fwd.h"

namespace cohort {

// The byte-pair encoders of `tokenizer.json`, giving the ids that Hugging Face's tokenizers gives.
// A file that needs any other component is refused by that component's name. Thread-safe.
class Tokenizer {
 public:
  // Reads tokenizer.json, and further tokens and the special ones' names from
  // tokenizer_config.json.
  static absl::StatusOr<std::shared_ptr<const Tokenizer>> Load(const std::filesystem::path& folder);
  // Takes the text of tokenizer.json alone, so the result has no begin or end id.
  static absl::StatusOr<std::shared_ptr<const Tokenizer>> Parse(absl::string_view json);

  ~Tokenizer();

  // `add_special_tokens` adds what the file's post-processor adds, such as a begin token. A
  // rendered chat template holds those already. Invalid UTF-8 is an input error.
  // No added token is matched across a `divider`, which is itself left out.
  absl::StatusOr<std::vector<int32_t>> Encode(absl::string_view text, bool add_special_tokens,
                                              absl::string_view divider = "") const;

  // Always valid UTF-8: broken characters become U+FFFD, and ids without a token are left out.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // Control tokens are the special tokens that give a chat its structure: all but paired tags such
  // as <think> and </think>, which belong to a message's text. These two functions keep those that
  // mark a thought or a call, so that text/answer.h can read the result.
  std::string DecodeWithoutControlTokens(std::span<const int32_t> ids) const;
  std::string RemoveControlTokens(absl::string_view text) const;
  // Puts `divider` inside each control token that the text spells, so that Encode keeps it as text.
  std::string DivideControlTokens(absl::string_view text, absl::string_view divider) const;

  bool IsControl(int32_t id) const;

  // Whether both have the same tokens under the same ids, and split text in the same way.
  bool SameAs(const Tokenizer& other) const;

  // False for the spare rows of a model's embedding.
  bool Has(int32_t id) const;
  // One more than the largest id.
  int32_t size() const;
  // The id of a whole token as the file spells it, such as "<|image_pad|>".
  std::optional<int32_t> Find(absl::string_view token) const;

  std::optional<int32_t> bos_id() const { return bos_id_; }
  std::optional<int32_t> eos_id() const { return eos_id_; }

 private:
  struct Pipeline;

  explicit Tokenizer(std::unique_ptr<const Pipeline> pipeline);
  static absl::StatusOr<std::shared_ptr<Tokenizer>> Build(absl::string_view json,
                                                          const Json& more_tokens);

  std::unique_ptr<const Pipeline> pipeline_;
  std::optional<int32_t> bos_id_;
  std::optional<int32_t> eos_id_;
};

}  // namespace cohort
