#include "model/hub/hub_dataset.h"

#include <algorithm>
#include <set>

#include "model/hub/client.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr int kDataFilesAtOnce = 4;
// The hub's own advice is to stay below this.
constexpr int kMostRepositoryFiles = 100'000;

struct Contents {
  std::string commit;
  Json configs;
  std::vector<std::string> files;
};

std::optional<Contents> CachedContents(const hub::Cache& cache, const std::string& commit) {
  const Json note = ReadJsonFile(cache.Contents(commit)).value_or(Json());
  if (!note.contains("configs") || !note.contains("files")) return std::nullopt;
  return Contents{commit, note["configs"], note["files"]};
}

bool StaysInside(const fs::path& name) {
  return name.is_relative() && std::ranges::count(name, fs::path("..")) == 0;
}

absl::StatusOr<std::vector<std::string>> ListTree(const hub::Client& client, std::string path) {
  std::set<std::string> files;
  for (size_t entries = 0; !path.empty();) {
    ASSIGN_OR_RETURN(const hub::Client::Page page, client.Get(path, /*retry=*/true));
    const Json list = ParseJson(page.body).value_or(Json());
    if (!list.is_array()) return Fault("the hub's answer is not a list of files");
    for (const Json& entry : list) {
      if (entry.at("type") != "file") continue;
      if (const std::string name = entry.at("path"); StaysInside(name)) files.insert(name);
    }
    entries += std::max<size_t>(list.size(), 1000);  // A list without an end may have empty pages.
    if (entries > kMostRepositoryFiles + 1000) {
      return InputError("it has over ", WithCommas(kMostRepositoryFiles),
                        " files. Download those that you need, and give their folder.");
    }
    path = page.next;
  }
  return std::vector(files.begin(), files.end());
}

absl::StatusOr<Contents> AskForContents(const hub::Client& client, const hub::Cache& cache,
                                        const std::string& api, const std::string& revision,
                                        bool retry) {
  ASSIGN_OR_RETURN(
      const hub::Client::Page page,
      client.Get(api + "/revision/" + hub::Escape(revision) + "?expand=sha&expand=cardData",
                 retry));
  Json info = ParseJson(page.body).value_or(Json());
  if (!info.contains("sha") || !hub::IsHash(info["sha"].get<std::string>()))
    return Fault("the hub's answer names no commit");
  Contents contents = {info["sha"], info["cardData"]["configs"]};
  if (auto cached = CachedContents(cache, contents.commit)) return *std::move(cached);
  ASSIGN_OR_RETURN(contents.files,
                   ListTree(client, api + "/tree/" + contents.commit + "?recursive=true"));
  // The cache may be read-only.
  CreateFolders(cache.Contents(contents.commit).parent_path()).IgnoreError();
  WriteSharedFile(cache.Contents(contents.commit),
                  DumpJson({{"configs", contents.configs}, {"files", contents.files}}))
      .IgnoreError();
  return contents;
}

absl::StatusOr<HubDataset> FetchAt(const hub::Repository& repository, const std::string& revision,
                                   const ChooseFiles& choose,
                                   const std::function<bool()>& cancelled) {
  if (!hub::IsPlainName(repository.id, 2)) return InputError("that is no hub id");
  if (!hub::IsPlainName(revision, 8))
    return InputError("'", revision, "' is no branch, tag or commit");
  const auto settings = hub::Settings::FromEnvironment();
  const hub::Cache cache(settings.cache, repository);
  const auto locate = [&](const std::string& commit, const std::vector<std::string>& names) {
    HubDataset dataset = {commit};
    for (const std::string& name : names) dataset.files.push_back(cache.Snapshot(commit) / name);
    return dataset;
  };
  std::optional<HubDataset> cached;
  if (const auto known = CachedContents(cache, cache.ReadRef(revision).value_or("none"))) {
    const auto names = choose(known->configs, known->files);
    const bool is_final = settings.offline || known->commit == revision;
    if (is_final) RETURN_IF_ERROR(names.status());
    if (names.ok()) cached = locate(known->commit, *names);
    if (cached && !std::ranges::all_of(cached->files, IsFile)) cached.reset();
    if (cached && is_final) return *cached;
  }
  if (settings.offline) {
    return absl::NotFoundError(
        absl::StrCat("there is no such folder, Cohort has put no whole copy in the cache at ",
                     settings.cache.string(), ", and HF_HUB_OFFLINE forbids a download"));
  }
  const hub::Client client(settings, cache, repository, cancelled);
  const absl::StatusOr<Contents> contents =
      AskForContents(client, cache, repository.ApiPath(), revision, /*retry=*/!cached);
  if (const absl::Status& error = contents.status(); !error.ok()) {
    if (!cached || absl::IsCancelled(error) || absl::IsInvalidArgument(error)) return error;
    LogWarning(repository.id,
               ": using the cached copy, because the hub could not confirm it: ", error.message());
    return *cached;
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   choose(contents->configs, contents->files));
  RETURN_IF_ERROR(client.Fetch(contents->commit, names, kDataFilesAtOnce));
  RETURN_IF_ERROR(cache.WriteRef(revision, contents->commit));
  return locate(contents->commit, names);
}

}  // namespace

absl::StatusOr<HubDataset> FetchDataset(const std::string& id, const std::string& revision,
                                        const ChooseFiles& choose,
                                        const std::function<bool()>& cancelled) {
  absl::StatusOr<HubDataset> found = Catching([&] {
    return FetchAt({id, "dataset"}, revision.empty() ? "main" : revision, choose, cancelled);
  });
  if (found.ok()) return found;
  return WithContext(found.status(),
                     absl::StrCat("dataset ", id, revision.empty() ? "" : " at ", revision));
}

}  // namespace cohort
