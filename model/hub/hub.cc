#include "model/hub/hub.h"

#include <algorithm>
#include <optional>

#include "absl/strings/match.h"
#include "model/config/model_config.h"
#include "model/hub/client.h"
#include "model/hub/model_files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr int kShardsAtOnce = 4;

absl::StatusOr<std::vector<std::string>> ReadShardNames(const fs::path& snapshot) {
  ASSIGN_OR_RETURN(const Json index, ReadJsonFile(snapshot / kIndex));
  if (!index.contains("weight_map")) return InputError(kIndex, " has no weight_map");
  std::set<std::string> shards;
  for (const Json& shard : index["weight_map"]) {
    if (!shard.is_string() || !hub::IsPlainName(shard.get<std::string>(), 1)) {
      return InputError(kIndex, " names a shard that is no plain file name");
    }
    shards.insert(shard.get<std::string>());
  }
  return std::vector(shards.begin(), shards.end());
}

bool HasRequiredFiles(const fs::path& snapshot, bool weights) {
  const auto has = [&](const std::string& file) { return IsFile(snapshot / file); };
  if (!has("config.json") || !has("tokenizer.json")) return false;
  if (!weights || has(kWeights)) return true;
  const absl::StatusOr<std::vector<std::string>> shards = ReadShardNames(snapshot);
  return shards.ok() && std::ranges::all_of(*shards, has);
}

// Whether the cache knows of every optional file either its bytes or that there is none.
bool KnowsAllFiles(const hub::Cache& cache, const std::string& commit) {
  return std::ranges::all_of(kModelFiles, [&](const char* file) {
    return IsFile(cache.Snapshot(commit) / file) || cache.IsKnownAbsent(commit, file);
  });
}

absl::Status CheckListing(const hub::Listing& listing, bool weights) {
  const auto has = [&](const char* file) { return listing.files.contains(file); };
  if (!has("config.json") && has("adapter_config.json")) {
    return InputError(
        "this is an adapter, not a model. Give its base as `model`, and download it "
        "to a folder for `lora.init_from`.");
  }
  for (const char* file : {"config.json", "tokenizer.json"}) {
    if (!has(file))
      return InputError("it has no ", file, ". Use a checkpoint saved by transformers.");
  }
  if (weights && !has(kWeights) && !has(kIndex)) {
    return InputError("it has no ", kWeights,
                      ". Cohort does not read pickled, GGUF or ONNX weights.");
  }
  return absl::OkStatus();
}

absl::Status FetchSnapshot(const hub::Client& client, const hub::Cache& cache,
                           const hub::Listing& listing, bool weights) {
  RETURN_IF_ERROR(CheckListing(listing, weights));
  const fs::path snapshot = cache.Snapshot(listing.commit);
  std::vector<std::string> files;
  for (const char* file : kModelFiles) {
    if (listing.files.contains(file)) {
      files.emplace_back(file);
    } else {
      cache.MarkAbsent(listing.commit, file).IgnoreError();  // The cache may be read-only.
    }
  }
  RETURN_IF_ERROR(client.Fetch(listing.commit, files, /*at_once=*/1));
  if (!weights) return absl::OkStatus();
  // Refuses an unsupported model before its gigabytes are downloaded.
  RETURN_IF_ERROR(LoadModelConfig(snapshot).status());
  if (listing.files.contains(kWeights)) return client.Fetch(listing.commit, {kWeights}, 1);
  RETURN_IF_ERROR(client.Fetch(listing.commit, {kIndex}, 1));
  ASSIGN_OR_RETURN(files, ReadShardNames(snapshot));
  return client.Fetch(listing.commit, files, kShardsAtOnce);
}

absl::StatusOr<ModelFolder> FindOnHub(const std::string& id, const HubOptions& options) {
  const std::string revision = options.revision.empty() ? "main" : options.revision;
  if (!hub::IsPlainName(revision, 8))
    return InputError("'", revision, "' is no branch, tag or commit");
  const auto settings = hub::Settings::FromEnvironment();
  const hub::Cache cache(settings.cache, {id});
  std::optional<ModelFolder> cached;
  if (const auto commit = cache.ReadRef(revision);
      commit && HasRequiredFiles(cache.Snapshot(*commit), options.weights)) {
    cached = {cache.Snapshot(*commit), *commit};
    if (settings.offline || (*commit == revision && KnowsAllFiles(cache, revision))) return *cached;
  }
  if (settings.offline) {
    return absl::NotFoundError(
        absl::StrCat("there is no such folder, the cache at ", settings.cache.string(),
                     " has no whole copy, and HF_HUB_OFFLINE forbids a download"));
  }
  const hub::Client client(settings, cache, {id}, options.cancelled);
  const absl::StatusOr<hub::Listing> listing = client.List(revision, /*retry=*/!cached);
  if (!listing.ok()) {
    const absl::Status& error = listing.status();
    if (!cached || absl::IsCancelled(error) || absl::IsInvalidArgument(error)) return error;
    LogWarning(id,
               ": using the cached copy, because the hub could not confirm it: ", error.message());
    return *cached;
  }
  RETURN_IF_ERROR(FetchSnapshot(client, cache, *listing, options.weights));
  // Only now, so that a failed update leaves the name on the snapshot that is whole.
  RETURN_IF_ERROR(cache.WriteRef(revision, listing->commit));
  return ModelFolder{cache.Snapshot(listing->commit), listing->commit};
}

}  // namespace

absl::StatusOr<ModelFolder> FindModel(const std::string& id_or_folder, const HubOptions& options) {
  if (IsFolder(id_or_folder)) return ModelFolder{fs::absolute(id_or_folder)};
  if (IsFile(id_or_folder)) {
    return InputError("the model ", id_or_folder,
                      " is a file. Give the folder that holds config.json.");
  }
  if (!hub::IsPlainName(id_or_folder, 2) || absl::StrContains(id_or_folder, "--")) {
    return absl::NotFoundError(absl::StrCat(
        "the model '", id_or_folder, "' is neither a folder nor a hub id such as Qwen/Qwen3-0.6B"));
  }
  absl::StatusOr<ModelFolder> found = FindOnHub(id_or_folder, options);
  if (found.ok()) return found;
  return WithContext(found.status(),
                     absl::StrCat("model ", id_or_folder, options.revision.empty() ? "" : " at ",
                                  options.revision));
}

}  // namespace cohort
