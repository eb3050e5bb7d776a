#include "data/readers/dataset_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Paths = std::vector<fs::path>;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// In order, and without hidden entries, which a shell's * leaves out too, or what runs have
// written.
Paths Children(const fs::path& folder) {
  const Json list = ReadJsonFile(folder / kRunFilesList).value_or(Json());
  const Json written = list.contains("entries") ? list["entries"] : Json::array();
  Paths children;
  std::error_code error;
  for (fs::directory_iterator it(folder.empty() ? "." : folder, error), end; it != end;
       it.increment(error)) {
    const fs::path name = it->path().filename();
    if (name.native().starts_with('.') ||
        std::count(written.begin(), written.end(), name.native()) > 0)
      continue;
    children.push_back(folder / name);
  }
  std::ranges::sort(children);
  return children;
}

class Lister {
 public:
  Lister(const SplitChoice& split, const PathPolicy& policy) : split_(split), policy_(policy) {}

  absl::Status AddPattern(const fs::path& pattern) {
    if (Exists(pattern) || pattern.native().find_first_of("*?[") == std::string::npos) {
      return Add(pattern);
    }
    std::set<fs::path> matches;
    RETURN_IF_ERROR(Match({}, pattern.begin(), pattern.end(), matches));
    if (matches.empty()) return absl::NotFoundError("no file matches " + pattern.string());
    for (const fs::path& match : matches) RETURN_IF_ERROR(Add(match));
    return absl::OkStatus();
  }

  Paths files;

 private:
  // As glob(3) would, but with ** for any depth, and without looking into a forbidden folder.
  absl::Status Match(const fs::path& prefix, fs::path::iterator part, fs::path::iterator end,
                     std::set<fs::path>& matches) {
    if (part == end) {
      matches.insert(prefix);
      return absl::OkStatus();
    }
    const fs::path::iterator next = std::next(part);
    if (*part != "**" && Exists(prefix / *part)) return Match(prefix / *part, next, end, matches);
    if (!prefix.empty() && !IsFolder(prefix)) return absl::OkStatus();
    RETURN_IF_ERROR(policy_.Check(prefix.empty() ? "." : prefix));
    if (*part == "**" && next != end) RETURN_IF_ERROR(Match(prefix, next, end, matches));
    for (const fs::path& child : Children(prefix)) {
      std::error_code ignored;
      if (*part == "**" && IsFolder(child)) {
        if (!fs::is_symlink(child, ignored)) RETURN_IF_ERROR(Match(child, part, end, matches));
      } else if (::fnmatch(part->c_str(), child.filename().c_str(), 0) == 0) {
        RETURN_IF_ERROR(Match(child, next, end, matches));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Add(const fs::path& path) {
    RETURN_IF_ERROR(policy_.Check(path));
    if (!IsFolder(path)) return AddFile(path);
    if (IsFile(path / "dataset_dict.json")) return AddSavedSplits(path);
    return IsFile(path / "state.json") ? AddSaved(path) : AddLooseFiles(path);
  }

  absl::Status AddFile(const fs::path& path) {
    RETURN_IF_ERROR(policy_.Check(path));
    files.push_back(path);
    return absl::OkStatus();
  }

  // The strings in a list of the datasets library's index file, or one field of each entry.
  absl::StatusOr<std::vector<std::string>> ReadNames(const fs::path& file, const char* list,
                                                     const char* field) {
    RETURN_IF_ERROR(policy_.Check(file));
    ASSIGN_OR_RETURN(const Json index, ReadJsonFile(file));
    try {
      std::vector<std::string> names;
      for (const Json& entry : index.at(list)) names.push_back(field ? entry.at(field) : entry);
      return names;
    } catch (const Json::exception&) {
      return InputError(file.string(), " has no '", list, "' as the datasets library writes it");
    }
  }

  absl::Status AddSavedSplits(const fs::path& folder) {
    ASSIGN_OR_RETURN(const auto splits, ReadNames(folder / "dataset_dict.json", "splits", nullptr));
    ASSIGN_OR_RETURN(const std::string split,
                     ChooseSplit(folder, {splits.begin(), splits.end()}, split_));
    return AddSaved(folder / split);
  }

  absl::Status AddSaved(const fs::path& folder) {
    ASSIGN_OR_RETURN(const auto names, ReadNames(folder / "state.json", "_data_files", "filename"));
    for (const std::string& name : names) RETURN_IF_ERROR(AddFile(folder / name));
    return absl::OkStatus();
  }

  // Takes the data files in the folder, and in those folders within it that repositories use.
  absl::Status AddLooseFiles(const fs::path& folder) {
    const Paths children = Children(folder);
    Paths entries = children;
    std::string partition;
    for (const fs::path& child : children) {
      if (!IsFolder(child)) continue;
      const std::string name = child.filename();
      if (absl::StrContains(name, '=')) partition = name;
      if (name != "data" && SplitInName(name, split_.name) != name) continue;
      RETURN_IF_ERROR(policy_.Check(child));
      std::ranges::copy(Children(child), std::back_inserter(entries));
    }
    std::erase_if(entries, IsFolder);
    if (entries.empty() && !partition.empty()) {
      return InputError(folder.string(), " is partitioned into folders such as ", partition,
                        ", and Cohort reads no column from a folder's name. Save it without "
                        "partitions, or if that column is not needed, give ",
                        (folder / "**/*.parquet").string());
    }
    ASSIGN_OR_RETURN(const Paths chosen, ChooseByNames(folder, entries, split_));
    for (const fs::path& file : chosen) RETURN_IF_ERROR(AddFile(file));
    return absl::OkStatus();
  }

  const SplitChoice& split_;
  const PathPolicy& policy_;
};

}  // namespace

absl::StatusOr<Paths> ListDatasetFiles(std::span<const std::string> paths, const SplitChoice& split,
                                       const PathPolicy& policy) {
  Lister lister(split, policy);
  for (const std::string& path : paths) RETURN_IF_ERROR(lister.AddPattern(path));
  return std::move(lister.files);
}

}  // namespace cohort
