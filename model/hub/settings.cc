#include "model/hub/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "runtime/base/files.h"

namespace cohort::hub {
namespace {

// The first of the variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path PathVariable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = Variable(names, fallback);
  return path.starts_with("~/") ? Variable({"HOME"}, ".") + path.substr(1) : path;
}

bool IsOn(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToLower(Variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

absl::Duration Timeout(const char* name) {
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(Variable({name}), &seconds) || seconds <= 0) seconds = 10;
  return absl::Seconds(std::min<int64_t>(seconds, 600));
}

}  // namespace

Settings Settings::FromEnvironment() {
  const fs::path home =
      PathVariable({"HF_HOME"}, PathVariable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  Settings settings = {
      .endpoint = Variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
      .cache = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .certificates = Variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .offline = IsOn({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .show_progress = !IsOn({"HF_HUB_DISABLE_PROGRESS_BARS"}),
      .metadata_timeout = Timeout("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = Timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.token.empty()) {
    settings.token = ReadFile(PathVariable({"HF_TOKEN_PATH"}, home / "token"), 4096).value_or("");
  }
  std::erase_if(settings.token, [](char c) { return !absl::ascii_isgraph(c); });
  return settings;
}

}  // namespace cohort::hub
