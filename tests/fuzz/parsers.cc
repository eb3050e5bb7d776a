#include "tests/fuzz/parsers.h"

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "data/example.h"
#include "data/readers/dataset.h"
#include "job/file/job_file.h"
#include "model/weights/safetensors.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"
#include "text/answer.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace cohort {
namespace {

template <typename T>
bool Taken(const absl::StatusOr<T>& result) {
  COHORT_CHECK(result.ok() || ExitCode(result.status()) == 2);
  return result.ok();
}

bool IsUtf8(const std::string& text) { return ToValidUtf8(text) == text; }

fs::path AsFile(absl::string_view bytes) {
  static const TemporaryFolder folder = TemporaryFolder::Create().value();
  fs::path path = folder.path() / "input";
  fs::remove(path);  // Truncating would make some file systems flush.
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::pair<absl::string_view, absl::string_view> FirstLineAndRest(absl::string_view bytes) {
  return absl::StrSplit(bytes, absl::MaxSplits('\n', 1));
}

bool FeedJobFile(absl::string_view bytes) {
  absl::StatusOr<v1::JobSpec> job = ParseJob(bytes, "job.yaml");
  if (!Taken(job)) return false;
  COHORT_CHECK(CompleteJob(*job, "/jobs").ok());
  const std::string written = JobToYaml(*job);
  job = ParseJob(written, "job.yaml");
  COHORT_CHECK(job.ok() && CompleteJob(*job, "/jobs").ok() && JobToYaml(*job) == written);
  return true;
}

// A first line that starts with a brace is a header, and gets the right length put before it.
bool FeedSafetensors(absl::string_view bytes) {
  std::string whole(bytes);
  if (const auto [header, data] = FirstLineAndRest(bytes); absl::StartsWith(header, "{")) {
    const uint64_t length = header.size();
    whole =
        absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&length), 8), header, data);
  }
  const absl::StatusOr<SafetensorsFile> file = SafetensorsFile::Open(AsFile(whole));
  if (!Taken(file)) return false;
  for (const auto& [name, entry] : file->header()) {
    const absl::StatusOr<at::Tensor> tensor = file->Read(name);
    if (Taken(tensor)) COHORT_CHECK(tensor->nbytes() == entry.end - entry.begin);
  }
  return true;
}

// The first line is a text, and the rest is tokenizer.json.
bool FeedTokenizer(absl::string_view bytes) {
  const auto [text, json] = FirstLineAndRest(bytes);
  const auto parsed = Tokenizer::Parse(json);
  if (!Taken(parsed)) return false;
  const Tokenizer& tokenizer = **parsed;
  absl::StatusOr<std::vector<int32_t>> ids = tokenizer.Encode(text, /*add_special_tokens=*/true);
  if (!Taken(ids)) return false;
  for (const int32_t id : *ids) COHORT_CHECK(tokenizer.Has(id));
  for (const char byte : text) ids->push_back(byte % 24);
  COHORT_CHECK(IsUtf8(tokenizer.Decode(*ids, /*skip_special_tokens=*/false)));
  return true;
}

bool FeedTemplate(absl::string_view bytes) {
  static const Json messages = *ParseJson(R"([
      {"role": "system", "content": " Sé brief\n"},
      {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "😀?"}]},
      {"role": "assistant", "content": "<think>a</think>b", "calls": [{"n": 1.5, "x": null}]}])");
  const absl::StatusOr<ChatTemplate> chat = ChatTemplate::Parse(bytes, {{"bos_token", "<s>"}});
  if (!Taken(chat)) return false;
  const absl::StatusOr<std::string> text = chat->Render(messages, nullptr);
  COHORT_CHECK(!Taken(text) || IsUtf8(*text));
  return text.ok();
}

// A turn is valid UTF-8, as the tokenizer gives it.
bool FeedToolCalls(absl::string_view bytes) {
  static const Json tools = *ParseJson(
      R"([{"function": {"name": "f", "parameters": {"properties": {"x": {"type": "string"}}}}}, {}])");
  const std::string text = ToValidUtf8(bytes);
  bool any_call = false;
  for (const CallSyntax syntax :
       {CallSyntax::kJsonInTags, CallSyntax::kXml, CallSyntax::kBareJson, CallSyntax::kGemma}) {
    const ThoughtMarks* const opened = ThoughtOpenedBy(text.starts_with(' ') ? "<think>" : "");
    const ModelAnswer answer = ReadAnswer({text, opened}, syntax, tools);
    COHORT_CHECK(IsUtf8(answer.text) && IsUtf8(answer.thought));
    for (const ToolCall& call : answer.calls) {
      COHORT_CHECK(IsUtf8(call.name) && ParseJson(call.arguments).ok());
      any_call = true;
    }
  }
  return any_call;
}

bool FeedDataset(absl::string_view bytes) {
  // Arrow parses these formats.
  for (const char* magic : {"PAR1", "ARROW1", "\xFF\xFF\xFF\xFF"}) {
    if (absl::StartsWith(bytes, magic)) return false;
  }
  const RowLayout layout = {.takes_images = true};
  const absl::StatusOr<Dataset> dataset =
      Dataset::Open({.paths = {AsFile(bytes)}, .key_columns = layout.PromptColumns()});
  if (!Taken(dataset)) return false;
  bool all = true;
  for (int64_t index = 0; index < dataset->size(); ++index) {
    const absl::StatusOr<Json> row = dataset->Read(index);
    COHORT_CHECK(!row.ok() || row->is_object());
    all = Taken(row) && Taken(ParseExample(*row, layout)) && all;
  }
  return all;
}

}  // namespace

const std::map<std::string, Feed>& Parsers() {
  static const std::map<std::string, Feed> parsers = {
      {"job_file", FeedJobFile},  {"safetensors", FeedSafetensors}, {"tokenizer", FeedTokenizer},
      {"template", FeedTemplate}, {"tool_calls", FeedToolCalls},    {"dataset", FeedDataset}};
  return parsers;
}

}  // namespace cohort
