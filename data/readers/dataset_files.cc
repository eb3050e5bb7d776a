#include "data/readers/dataset_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "data/readers/card.h"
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
std::vector<fs::directory_entry> Children(const fs::path& folder) {
  const Json list = ReadJsonFile(folder / kRunFilesList).value_or(Json());
  const Json written = list.contains("entries") ? list["entries"] : Json::array();
  std::vector<fs::directory_entry> children;
  std::error_code error;
  for (fs::directory_iterator it(folder.empty() ? "." : folder, error), end; it != end;
       it.increment(error)) {
    const fs::path name = it->path().filename();
    if (name.native().starts_with('.') ||
        std::count(written.begin(), written.end(), name.native()) > 0)
      continue;
    children.push_back(*it);
  }
  std::ranges::sort(children);
  return children;
}

// Their JSON files are no rows, though they often lie beside some.
bool HoldsAModelOrARun(const fs::path& folder) {
  return IsFile(folder / "tokenizer.json") || IsFile(folder / "adapter_config.json") ||
         (IsFile(folder / "metrics.jsonl") && IsFolder(folder / "checkpoints"));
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

  Paths files, left_out;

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
    for (const fs::directory_entry& entry : Children(prefix)) {
      const fs::path child = prefix / entry.path().filename();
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

  // Adds the names of the files below `top / inner`, from `top`.
  absl::Status Walk(const fs::path& top, const fs::path& inner, std::vector<std::string>& names) {
    for (const fs::directory_entry& child : Children(top / inner)) {
      const fs::path name = inner / child.path().filename();
      std::error_code ignored;
      if (!child.is_directory(ignored)) {
        names.push_back(name);
      } else if (!child.is_symlink(ignored)) {
        if (policy_.Check(child).ok() && !HoldsAModelOrARun(child))
          RETURN_IF_ERROR(Walk(top, name, names));
      } else if (inner.empty() && (name == "data" || name == split_.name || NamesASplit(name))) {
        RETURN_IF_ERROR(policy_.Check(child));
        RETURN_IF_ERROR(Walk(top, name, names));
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddLooseFiles(const fs::path& folder) {
    std::vector<std::string> names;
    RETURN_IF_ERROR(Walk(folder, {}, names));
    ASSIGN_OR_RETURN(const Json configs, ReadCardConfigs(folder, policy_));
    ASSIGN_OR_RETURN(const SplitFiles found,
                     ChooseFilesOf(folder, configs, std::move(names), split_));
    for (const fs::path name : found.chosen) {
      if (configs.is_null() && absl::StrContains(name.parent_path().native(), '=')) {
        return InputError(folder.string(), " is partitioned into folders such as ",
                          name.parent_path().string(),
                          ", and Cohort reads no column from a folder's name. Save it without "
                          "partitions, or if that column is not needed, give ",
                          (folder / "**/*").string(), name.extension().string());
      }
      RETURN_IF_ERROR(AddFile(folder / name));
    }
    for (const std::string& name : found.left_out) left_out.push_back(folder / name);
    return absl::OkStatus();
  }

  const SplitChoice& split_;
  const PathPolicy& policy_;
};

}  // namespace

absl::StatusOr<Paths> ListDatasetFiles(std::span<const std::string> paths, const SplitChoice& split,
                                       const PathPolicy& policy, Paths* left_out) {
  Lister lister(split, policy);
  for (const std::string& path : paths) RETURN_IF_ERROR(lister.AddPattern(path));
  if (left_out != nullptr) *left_out = std::move(lister.left_out);
  return std::move(lister.files);
}

}  // namespace cohort
