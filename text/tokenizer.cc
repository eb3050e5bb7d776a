#include "text/tokenizer.h"

#include <map>
#include <numeric>
#include <set>

#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "runtime/base/files.h"
#include "runtime/base/hash.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/answer.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/byte_level.h"
#include "text/bpe/model.h"
#include "text/bpe/stages.h"
#include "text/bpe/tokenizer_file.h"
#include "text/tokenizer_config.h"
#include "text/unicode/unicode.h"

namespace cohort {
namespace {

// Positions in a word are 32-bit, also after normalising has lengthened the text.
constexpr int64_t kMaxTextBytes = 128 << 20;

absl::StatusOr<bpe::Model::Options> ParseModelOptions(const Json& model) {
  if (const std::string type = model.value("type", "BPE"); type != "BPE") {
    return InputError("the model ", type, " is not supported. Cohort reads BPE tokenizers");
  }
  for (const char* option : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    const Json value = model.value(option, Json());
    // NOLINTNEXTLINE(readability-container-size-empty): no JSON string is empty().
    if (!value.is_null() && value != "" && value != 0) {
      return InputError("the BPE option ", option, " is not supported");
    }
  }
  const Json unknown = model.value("unk_token", Json());
  return bpe::Model::Options{
      .unknown_token = unknown.is_null() ? "" : unknown.get<std::string>(),
      .fuse_unknown = model.value("fuse_unk", false),
      .byte_fallback = model.value("byte_fallback", false),
      .ignore_merges = model.value("ignore_merges", false),
  };
}

// A job's rows, its checks and its model each load the tokenizer, as do the jobs beside it.
struct LoadedTokenizers {
  absl::Mutex mutex;
  // By the checksum of tokenizer.json, and what the other files add to it.
  std::map<std::pair<uint64_t, std::string>, std::weak_ptr<const Tokenizer>> by_content
      ABSL_GUARDED_BY(mutex);
};

}  // namespace

struct Tokenizer::Pipeline {
  absl::Status Read(bpe::TokenizerFile file, const Json& more_tokens);
  absl::Status ReadAddedToken(const Json& entry);
  void SetToken(int32_t id, std::string text, bool is_special);
  // Encodes text that holds none of `raw_tokens`.
  absl::Status Encode(std::string_view text, absl::string_view divider,
                      std::vector<int32_t>& ids) const;
  void FindControlTokens();

  // In the order in which they see a text.
  bpe::AddedTokens raw_tokens;
  bpe::Normalizer normalizer;
  bpe::AddedTokens normalized_tokens;
  bpe::PreTokenizer pre_tokenizer;
  bpe::Model model;
  bpe::PostProcessor post_processor;
  bpe::Decoder decoder;

  // By id. An id without a token has an empty text.
  std::vector<std::string> texts;
  std::vector<bool> special;
  std::vector<bool> control;
  bpe::AddedTokens control_tokens;
};

absl::Status Tokenizer::Pipeline::Read(bpe::TokenizerFile file, const Json& more_tokens) {
  Json& settings = file.settings;
  ASSIGN_OR_RETURN(const bpe::Model::Options options, ParseModelOptions(settings.at("model")));
  ASSIGN_OR_RETURN(normalizer, bpe::Normalizer::Parse(settings["normalizer"]));
  ASSIGN_OR_RETURN(pre_tokenizer, bpe::PreTokenizer::Parse(settings["pre_tokenizer"]));
  ASSIGN_OR_RETURN(post_processor, bpe::PostProcessor::Parse(settings["post_processor"]));
  ASSIGN_OR_RETURN(decoder, bpe::Decoder::Parse(settings["decoder"]));
  if (file.vocabulary.empty()) return InputError("the vocabulary is empty");
  ASSIGN_OR_RETURN(model, bpe::Model::Create(file.vocabulary, file.merges, options));
  for (auto& [text, id] : file.vocabulary) {
    if (text.empty()) return InputError("token ", id, " is empty");
    SetToken(id, std::move(text), /*is_special=*/false);
  }
  std::set<std::string> added;
  for (const Json& entry : settings["added_tokens"]) {
    RETURN_IF_ERROR(ReadAddedToken(entry));
    added.insert(entry["content"].get<std::string>());
  }
  // As in transformers, a new one takes the next id, whichever its config lists.
  for (Json entry : more_tokens) {
    const auto content = entry["content"].get<std::string>();
    if (content.empty() || !added.insert(content).second) continue;
    const int32_t known = model.Find(content);
    entry["id"] = known == bpe::kNoToken ? texts.size() : static_cast<size_t>(known);
    RETURN_IF_ERROR(ReadAddedToken(entry));
  }
  for (const auto* ids : {&post_processor.before, &post_processor.after}) {
    for (const int32_t id : *ids) {
      if (id >= std::ssize(texts) || texts[id].empty()) {
        return InputError("the post-processor adds the id ", id, ", which has no token");
      }
    }
  }
  FindControlTokens();
  return absl::OkStatus();
}

void Tokenizer::Pipeline::FindControlTokens() {
  std::map<std::string, int32_t> special_ids;
  for (int32_t id = 0; id < std::ssize(texts); ++id) {
    if (special[id]) special_ids[texts[id]] = id;
  }
  control = special;
  for (const auto& [text, id] : special_ids) {
    // SentencePiece's begin and end tokens only look like tags.
    if (!text.starts_with("</") || text == "</s>") continue;
    const auto opening = special_ids.find("<" + text.substr(2));
    if (opening != special_ids.end()) control[id] = control[opening->second] = false;
  }
  for (const auto& [text, id] : special_ids) {
    if (control[id]) control_tokens.Add(text, {id});
  }
}

absl::Status Tokenizer::Pipeline::ReadAddedToken(const Json& entry) {
  auto content = entry.at("content").get<std::string>();
  const Json& id = entry.at("id");
  if (content.empty() || !id.is_number_unsigned() || id.get<uint64_t>() > bpe::kMaxTokenId) {
    return InputError("the added token '", content, "' is empty or has a wrong id");
  }
  if (entry.value("single_word", false)) {
    return InputError("the added token '", content, "' has single_word, which is not supported");
  }
  const bpe::AddedTokens::Token token = {id.get<int32_t>(), entry.value("lstrip", false),
                                         entry.value("rstrip", false)};
  if (entry.value("normalized", false)) {
    normalized_tokens.Add(normalizer.Apply(content), token);
  } else {
    raw_tokens.Add(content, token);
  }
  SetToken(token.id, std::move(content), entry.value("special", false));
  return absl::OkStatus();
}

void Tokenizer::Pipeline::SetToken(int32_t id, std::string text, bool is_special) {
  if (id >= std::ssize(texts)) {
    texts.resize(id + 1);
    special.resize(id + 1);
  }
  texts[id] = std::move(text);
  special[id] = is_special;
}

absl::Status Tokenizer::Pipeline::Encode(std::string_view text, absl::string_view divider,
                                         std::vector<int32_t>& ids) const {
  const std::string normalized = normalizer.Apply(text);
  std::string visible;
  for (std::string_view rest = normalized; !rest.empty();) {
    const bpe::AddedTokens::Cut cut = normalized_tokens.CutFirst(rest);
    const std::string plain = absl::StrReplaceAll(AbslView(cut.before), {{divider, ""}});
    ASSIGN_OR_RETURN(const std::vector<std::string_view> words, pre_tokenizer.Words(plain));
    for (std::string_view word : words) {
      if (pre_tokenizer.byte_level()) {
        visible.clear();
        bpe::AppendVisible(word, visible);
        word = visible;
      }
      model.Encode(word, ids);
    }
    if (cut.id != bpe::kNoToken) ids.push_back(cut.id);
    rest = cut.after;
  }
  return absl::OkStatus();
}

Tokenizer::Tokenizer(std::unique_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::shared_ptr<Tokenizer>> Tokenizer::Build(absl::string_view json,
                                                            const Json& more_tokens) {
  ASSIGN_OR_RETURN(bpe::TokenizerFile file, bpe::ParseTokenizerFile(StdView(json)));
  auto pipeline = std::make_unique<Pipeline>();
  try {
    RETURN_IF_ERROR(pipeline->Read(std::move(file), more_tokens));
  } catch (const Json::exception& error) {
    const absl::string_view message = error.what();
    return InputError("not a tokenizer: ", message.substr(message.find("] ") + 2));
  }
  return std::shared_ptr<Tokenizer>(new Tokenizer(std::move(pipeline)));
}

absl::StatusOr<std::shared_ptr<const Tokenizer>> Tokenizer::Parse(absl::string_view json) {
  return Build(json, Json::array());
}

absl::StatusOr<std::shared_ptr<const Tokenizer>> Tokenizer::Load(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  if (IsFolder(folder) && !IsFile(path)) {
    return InputError(folder.string(),
                      " has no tokenizer.json. Write one with "
                      "AutoTokenizer.from_pretrained(model).save_pretrained(folder).");
  }
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path));
  ASSIGN_OR_RETURN(const TokenizerConfig config, LoadTokenizerConfig(folder));
  static auto& loaded = *new LoadedTokenizers();
  const absl::MutexLock lock(&loaded.mutex);
  std::erase_if(loaded.by_content, [](const auto& entry) { return entry.second.expired(); });
  const std::string settings = DumpJson(Json::array({config.added_tokens, config.special_tokens}));
  std::weak_ptr<const Tokenizer>& shared = loaded.by_content[{Checksum(json), settings}];
  if (auto in_use = shared.lock()) return in_use;
  absl::StatusOr<std::shared_ptr<Tokenizer>> built = Build(json, config.added_tokens);
  if (!built.ok()) return WithContext(built.status(), path.string());
  Tokenizer& tokenizer = **built;
  tokenizer.bos_id_ = tokenizer.Find(config.special_tokens.value("bos_token", ""));
  tokenizer.eos_id_ = tokenizer.Find(config.special_tokens.value("eos_token", ""));
  shared = *built;
  return built;
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(absl::string_view text,
                                                       bool add_special_tokens,
                                                       absl::string_view divider) const {
  if (std::ssize(text) > kMaxTextBytes) {
    return InputError("the text is over the limit of ", HumanBytes(kMaxTextBytes));
  }
  if (!unicode::IsValid(StdView(text))) return InputError("the text is not valid UTF-8");
  const bpe::PostProcessor& around = pipeline_->post_processor;
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = around.before;
  for (std::string_view rest = StdView(text); !rest.empty();) {
    const bpe::AddedTokens::Cut cut = pipeline_->raw_tokens.CutFirst(rest);
    RETURN_IF_ERROR(pipeline_->Encode(cut.before, divider, ids));
    if (cut.id != bpe::kNoToken) ids.push_back(cut.id);
    rest = cut.after;
  }
  if (add_special_tokens) ids.insert(ids.end(), around.after.begin(), around.after.end());
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  std::vector<std::string_view> tokens;
  tokens.reserve(ids.size());
  for (const int32_t id : ids) {
    if (!Has(id) || (skip_special_tokens && pipeline_->special[id])) continue;
    tokens.emplace_back(pipeline_->texts[id]);
  }
  return pipeline_->decoder.Apply(tokens);
}

std::string Tokenizer::DecodeWithoutControlTokens(std::span<const int32_t> ids) const {
  std::vector<int32_t> kept(ids.begin(), ids.end());
  std::erase_if(kept,
                [&](int32_t id) { return IsControl(id) && !IsAnswerMark(pipeline_->texts[id]); });
  return Decode(kept, /*skip_special_tokens=*/false);
}

std::string Tokenizer::RemoveControlTokens(absl::string_view text) const {
  std::string kept;
  for (std::string_view rest = StdView(text); !rest.empty();) {
    const bpe::AddedTokens::Cut cut = pipeline_->control_tokens.CutFirst(rest);
    kept += cut.before;
    if (Has(cut.id) && IsAnswerMark(pipeline_->texts[cut.id])) kept += pipeline_->texts[cut.id];
    rest = cut.after;
  }
  return kept;
}

std::string Tokenizer::DivideControlTokens(absl::string_view text,
                                           absl::string_view divider) const {
  std::string divided;
  for (std::string_view rest = StdView(text); !rest.empty();) {
    const bpe::AddedTokens::Cut cut = pipeline_->control_tokens.CutFirst(rest);
    // The search goes on after the token's first character, since another may overlap it.
    size_t end = std::min(cut.before.size() + 1, rest.size());
    while (end < rest.size() && (rest[end] & 0xC0) == 0x80) ++end;
    absl::StrAppend(&divided, AbslView(rest.substr(0, end)),
                    cut.id == bpe::kNoToken ? "" : divider);
    rest.remove_prefix(end);
  }
  return divided;
}

bool Tokenizer::IsControl(int32_t id) const { return Has(id) && pipeline_->control[id]; }

bool Tokenizer::SameAs(const Tokenizer& other) const {
  if (pipeline_->texts != other.pipeline_->texts) return false;
  // Files of one tokenizer differ with the release that saved them, so the results are compared.
  std::vector<int32_t> all(size());
  std::iota(all.begin(), all.end(), 0);
  const std::string text = Decode(all, /*skip_special_tokens=*/false);
  return Encode(text, /*add_special_tokens=*/false) == other.Encode(text, false);
}

bool Tokenizer::Has(int32_t id) const {
  return id >= 0 && id < size() && !pipeline_->texts[id].empty();
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(pipeline_->texts.size()); }

std::optional<int32_t> Tokenizer::Find(absl::string_view token) const {
  for (const auto* added : {&pipeline_->raw_tokens, &pipeline_->normalized_tokens}) {
    const int32_t id = added->CutFirst(StdView(token)).id;
    if (id != bpe::kNoToken && pipeline_->texts[id] == token) return id;
  }
  const int32_t id = pipeline_->model.Find(StdView(token));
  return id == bpe::kNoToken ? std::nullopt : std::optional(id);
}

}  // namespace cohort
