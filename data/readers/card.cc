#include "data/readers/card.h"

#include <yaml-cpp/yaml.h>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr int64_t kMostCardBytes = 16 << 20;

// Aliases can make a short text stand for any number of values, or for a loop.
Json YamlToJson(const YAML::Node& node, int depth, int& values_left) {
  if (--values_left < 0 || depth > 16) throw YAML::Exception(node.Mark(), "too many values");
  if (node.IsScalar()) return node.Scalar();
  Json json;
  for (const auto& entry : node) {
    if (node.IsSequence()) {
      json.push_back(YamlToJson(entry, depth + 1, values_left));
    } else if (const std::string& key = entry.first.Scalar(); key == "default") {
      json[key] = entry.second.as<bool>(false);
    } else if (!entry.second.IsNull()) {
      json[key] = YamlToJson(entry.second, depth + 1, values_left);
    }
  }
  return json;
}

absl::string_view FrontMatter(absl::string_view text) {
  text = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  if (!absl::ConsumePrefix(&text, "---")) return "";
  const size_t end = text.find("\n---");
  return end == absl::string_view::npos ? "" : text.substr(0, end);
}

}  // namespace

absl::StatusOr<Json> ReadCardConfigs(const fs::path& folder, const PathPolicy& policy) {
  for (const fs::path& file : {folder / ".huggingface.yaml", folder / "README.md"}) {
    if (!IsFile(file)) continue;
    RETURN_IF_ERROR(policy.Check(file));
    ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMostCardBytes));
    const std::string yaml = file.extension() == ".md" ? std::string(FrontMatter(text)) : text;
    if (!absl::StrContains(yaml, "configs")) continue;
    try {
      const YAML::Node card = YAML::Load(yaml);
      int values_left = 1'000'000;
      if (card.IsMap() && card["configs"]) return YamlToJson(card["configs"], 0, values_left);
    } catch (const YAML::Exception& error) {
      return InputError(file.string(), ": its YAML cannot be read: ", error.msg);
    }
  }
  return Json();
}

}  // namespace cohort
