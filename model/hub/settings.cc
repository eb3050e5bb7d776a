#include "model/hub/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "runtime/base/files.h"
#include "runtime/base/host.h"

namespace cohort::hub {
namespace {

fs::path PathVariable(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = EnvironmentVariable(names, fallback);
  return path.starts_with("~/") ? EnvironmentVariable({"HOME"}, ".") + path.substr(1) : path;
}

bool IsOn(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToLower(EnvironmentVariable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

absl::Duration Timeout(const char* name) {
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(EnvironmentVariable({name}), &seconds) || seconds <= 0) seconds = 10;
  return absl::Seconds(std::min<int64_t>(seconds, 600));
}

}  // namespace

Settings Settings::FromEnvironment() {
  const fs::path home =
      PathVariable({"HF_HOME"}, PathVariable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  Settings settings = {
      .endpoint = EnvironmentVariable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .token = EnvironmentVariable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
      .cache = PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
      .certificates =
          EnvironmentVariable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}),
      .offline = IsOn({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
      .show_progress = !IsOn({"HF_HUB_DISABLE_PROGRESS_BARS"}),
      .metadata_timeout = Timeout("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = Timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  settings.token_source =
      EnvironmentVariable({"HF_TOKEN"}).empty() ? "HUGGING_FACE_HUB_TOKEN" : "HF_TOKEN";
  if (settings.token.empty()) {
    settings.token_source = PathVariable({"HF_TOKEN_PATH"}, home / "token");
    settings.token = ReadFile(settings.token_source, 4096).value_or("");
  }
  std::erase_if(settings.token, [](char c) { return !absl::ascii_isgraph(c); });
  settings.token_withheld = !settings.token.empty() && IsOn({"HF_HUB_DISABLE_IMPLICIT_TOKEN"});
  if (settings.token_withheld) settings.token.clear();
  return settings;
}

}  // namespace cohort::hub
