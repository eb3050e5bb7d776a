#include "text/bpe/stages.h"

#include <charconv>

#include "absl/strings/str_join.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/bpe/byte_level.h"
#include "text/bpe/tokenizer_file.h"
#include "text/unicode/unicode.h"

namespace cohort::bpe {
namespace {

// What a ByteLevel step with use_regex splits by.
constexpr std::string_view kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string Type(const Json& step) { return step.at("type").get<std::string>(); }

// A stage is null, one step, or a Sequence that lists its steps under `list`.
std::vector<const Json*> Steps(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  if (Type(stage) != "Sequence") return {&stage};
  std::vector<const Json*> steps;
  for (const Json& child : stage.at(list)) {
    for (const Json* step : Steps(child, list)) steps.push_back(step);
  }
  return steps;
}

template <typename... Parts>
absl::Status Unsupported(const Parts&... parts) {
  return InputError("the ", parts...,
                    " is not supported. Cohort reads the BPE tokenizers of Llama 3, SmolLM2, Qwen "
                    "and Gemma");
}

absl::StatusOr<Replacement> ParseReplacement(const Json& step) {
  Replacement replacement = {step.at("pattern").value("String", ""),
                             step.at("content").get<std::string>()};
  // A long replacement would multiply the size of every text.
  if (replacement.from.empty() || replacement.to.size() > 8) {
    return Unsupported("step Replace with a regular expression or a long content");
  }
  return replacement;
}

void AppendReplaced(std::string_view text, const Replacement& replacement, std::string& result) {
  for (size_t at = 0; (at = unicode::Find(text, replacement.from)) != std::string_view::npos;) {
    result.append(text.substr(0, at)).append(replacement.to);
    text.remove_prefix(at + replacement.from.size());
  }
  result += text;
}

// The byte of a token such as <0x0A>.
std::optional<char> FallbackByte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token.back() != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace

absl::StatusOr<Normalizer> Normalizer::Parse(const Json& stage) {
  Normalizer normalizer;
  for (const Json* step : Steps(stage, "normalizers")) {
    const std::string type = Type(*step);
    if (type != "NFC" && type != "Replace") return Unsupported("normalizer ", type);
    if (normalizer.replacement_) return Unsupported("normalizer ", type, " after Replace");
    if (type == "NFC") {
      normalizer.nfc_ = true;
    } else {
      ASSIGN_OR_RETURN(normalizer.replacement_, ParseReplacement(*step));
    }
  }
  return normalizer;
}

std::string Normalizer::Apply(std::string_view text) const {
  std::string composed = nfc_ ? unicode::ToNfc(text) : std::string(text);
  if (!replacement_) return composed;
  std::string replaced;
  AppendReplaced(composed, *replacement_, replaced);
  return replaced;
}

absl::StatusOr<PreTokenizer> PreTokenizer::Parse(const Json& stage) {
  PreTokenizer pre_tokenizer;
  for (const Json* step : Steps(stage, "pretokenizers")) RETURN_IF_ERROR(pre_tokenizer.Add(*step));
  return pre_tokenizer;
}

absl::Status PreTokenizer::Add(const Json& step) {
  const std::string type = Type(step);
  if (byte_level_) return Unsupported("pre-tokenizer ", type, " after ByteLevel");
  absl::StatusOr<Regex> pattern;
  bool joins_previous = false;
  if (type == "ByteLevel") {
    if (step.value("add_prefix_space", true)) return Unsupported("option add_prefix_space");
    byte_level_ = true;
    if (!step.value("use_regex", true)) return absl::OkStatus();
    pattern = Regex::Compile(kGpt2Pattern);
  } else if (type == "Digits") {
    pattern = Regex::Compile(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
  } else if (type == "Split") {
    const auto behavior = step.at("behavior").get<std::string>();
    joins_previous = behavior == "MergedWithPrevious";
    if (!joins_previous && behavior != "Isolated") return Unsupported("Split behavior ", behavior);
    if (step.value("invert", false)) return Unsupported("Split option invert");
    const Json& source = step.at("pattern");
    pattern = source.contains("String") ? Regex::Literal(source.at("String").get<std::string>())
                                        : Regex::Compile(source.at("Regex").get<std::string>());
  } else {
    return Unsupported("pre-tokenizer ", type);
  }
  RETURN_IF_ERROR(pattern.status());
  splits_.push_back({*std::move(pattern), joins_previous});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string_view>> PreTokenizer::Words(std::string_view text) const {
  std::vector<std::string_view> words = {text};
  std::vector<std::string_view> matches;
  for (const Split& split : splits_) {
    for (const std::string_view piece : std::exchange(words, {})) {
      const char* start = piece.data();
      const auto end_word = [&](const char* end) {
        if (end > start) words.emplace_back(std::exchange(start, end), end);
      };
      matches.clear();
      RETURN_IF_ERROR(split.pattern.FindAll(piece, matches));
      for (const std::string_view match : matches) {
        if (!split.joins_previous) end_word(match.data());
        end_word(match.data() + match.size());
      }
      end_word(piece.data() + piece.size());
    }
  }
  return words;
}

absl::StatusOr<PostProcessor> PostProcessor::Parse(const Json& stage) {
  PostProcessor processor;
  bool seen_text = false;
  for (const Json* step : Steps(stage, "processors")) {
    const std::string type = Type(*step);
    if (type == "ByteLevel") continue;  // It changes only offsets.
    if (type != "TemplateProcessing") return Unsupported("post-processor ", type);
    if (seen_text) return Unsupported("post-processor with two templates");
    for (const Json& piece : step->at("single")) {
      if (piece.contains("Sequence")) {
        seen_text = true;
        continue;
      }
      const auto name = piece.at("SpecialToken").at("id").get<std::string>();
      for (const Json& id : step->at("special_tokens").at(name).at("ids")) {
        if (!id.is_number_unsigned() || id.get<uint64_t>() > kMaxTokenId) {
          return InputError("the post-processor's token ", name, " has a wrong id");
        }
        (seen_text ? processor.after : processor.before).push_back(id.get<int32_t>());
      }
    }
  }
  return processor;
}

absl::StatusOr<Decoder> Decoder::Parse(const Json& stage) {
  const std::vector<const Json*> steps = Steps(stage, "decoders");
  const std::string types =
      absl::StrJoin(steps, ", ", [](std::string* text, const Json* step) { *text += Type(*step); });
  Decoder decoder;
  if (types == "Replace, ByteFallback, Fuse") {
    ASSIGN_OR_RETURN(decoder.replacement_, ParseReplacement(*steps.front()));
  } else if (types != "ByteLevel") {
    return Unsupported("decoder [", types, "]");
  }
  return decoder;
}

std::string Decoder::Apply(std::span<const std::string_view> tokens) const {
  std::string text;
  if (!replacement_) {
    for (const std::string_view token : tokens) AppendBytes(token, text);
    return ToValidUtf8(text);
  }
  // A run of byte tokens counts only if all of it is valid.
  std::string run;
  const auto end_run = [&] {
    if (unicode::IsValid(run)) {
      text += run;
    } else {
      for (size_t i = 0; i < run.size(); ++i) text += "\uFFFD";
    }
    run.clear();
  };
  for (const std::string_view token : tokens) {
    if (const std::optional<char> byte = FallbackByte(token)) {
      run += *byte;
    } else {
      end_run();
      AppendReplaced(token, *replacement_, text);
    }
  }
  end_run();
  return text;
}

}  // namespace cohort::bpe
