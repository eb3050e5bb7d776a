#include "data/readers/splits.h"

#include <fnmatch.h>
#include <re2/re2.h>

#include <algorithm>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr absl::string_view kDataExtensions[] = {".jsonl", ".ndjson", ".json",   ".csv",
                                                 ".tsv",   ".arrow",  ".parquet"};
constexpr absl::string_view kHeldOutSplits[] = {"test", "validation", "valid",
                                                "val",  "eval",       "dev"};

// As fnmatch, with ** for any depth.
bool MatchesGlob(const fs::path& pattern, const fs::path& name) {
  const std::vector<fs::path> wanted(pattern.begin(), pattern.end());
  std::vector<bool> reached(wanted.size() + 1);  // By the parts of the name so far.
  reached[0] = true;
  for (const fs::path& part : name) {
    std::vector<bool> next(reached.size());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (!reached[i]) continue;
      if (wanted[i] == "**") next[i] = reached[i + 1] = true;
      if (::fnmatch(wanted[i].c_str(), part.c_str(), 0) == 0) next[i + 1] = true;
    }
    reached = std::move(next);
  }
  return reached.back();
}

absl::StatusOr<Json> ChooseConfig(const Json& configs, const std::string& wanted,
                                  const char* setting) {
  std::vector<std::string> names;
  for (const Json& config : configs) {
    const std::string& name = names.emplace_back(config.value("config_name", "default"));
    const bool is_default =
        configs.size() == 1 || name == "default" || config.value("default", false);
    if (wanted.empty() ? is_default : name == wanted) return config;
  }
  if (names.empty() && (wanted.empty() || wanted == "default")) return Json::object();
  if (names.empty())
    return InputError("its card lists no configurations. Remove ", setting, ".name.");
  return InputError("it has the configurations ", absl::StrJoin(names, ", "), ". Set ", setting,
                    ".name to one of them.");
}

// The globs of each split. Each list in a card may also be a single string.
std::map<std::string, std::vector<std::string>> GlobsOf(const Json& config) {
  std::map<std::string, std::vector<std::string>> globs;
  for (const Json& entry : config.value("data_files", Json::array())) {
    const bool named = entry.is_object();
    for (const Json& glob : named ? entry.at("path") : entry)
      globs[named ? entry.at("split") : Json("train")].push_back(glob);
  }
  return globs;
}

// To the datasets library, data/NAME-00000-of-00002.parquet is of the split NAME, so train_sft and
// train_gen are two. Takes those of `files` that are of `split`, if they are of several.
absl::StatusOr<std::vector<fs::path>> KeepOneSplit(const fs::path& folder,
                                                   const std::vector<fs::path>& files,
                                                   const std::string& split,
                                                   const SplitChoice& choice) {
  static const LazyRE2 kShard = {R"(data/(\w+)-\d{5}-of-\d{5}[^/]*)"};
  std::map<std::string, std::vector<fs::path>> by_name;
  std::set<std::string> names;
  for (const fs::path& file : files) {
    std::string name;
    if (!RE2::FullMatch(file.lexically_relative(folder).native(), *kShard, &name)) return files;
    by_name[*names.insert(name).first].push_back(file);
  }
  if (names.size() < 2) return files;
  ASSIGN_OR_RETURN(const std::string name, ChooseSplit(folder, names, {split, choice.held_out}));
  return by_name[name];
}

}  // namespace

std::string Extension(const fs::path& path) {
  const std::string last = absl::AsciiStrToLower(path.extension().native());
  return last == ".gz" || last == ".zst" ? absl::AsciiStrToLower(path.stem().extension().native())
                                         : last;
}

bool IsDataFile(const fs::path& path) {
  const std::string name = path.filename();
  return absl::c_linear_search(kDataExtensions, Extension(path)) &&
         !name.starts_with("dataset_info") && !name.starts_with('.');
}

absl::StatusOr<std::string> ChooseSplit(const fs::path& folder, const std::set<std::string>& splits,
                                        const SplitChoice& choice) {
  std::vector<std::string> matches;
  for (const std::string& split : splits) {
    const bool usual =
        choice.held_out ? absl::c_linear_search(kHeldOutSplits, split) : split == "train";
    if (choice.name.empty() ? usual || splits.size() == 1 : split == choice.name) {
      matches.push_back(split);
    }
  }
  if (matches.size() == 1) return matches[0];
  return InputError(folder.string(), " has the splits ", absl::StrJoin(splits, ", "), ". Set ",
                    choice.held_out ? "eval" : "dataset", ".split to one of them.");
}

std::string SplitInName(const fs::path& relative, const std::string& wanted) {
  const std::vector<std::string> words =
      absl::StrSplit(relative.native(), absl::ByAnyChar("/-_. "));
  const std::string file = relative.filename();
  if (!wanted.empty() && (file.starts_with(wanted + "-") || file.starts_with(wanted + ".") ||
                          *relative.begin() == wanted)) {
    return wanted;
  }
  for (const std::string& word : words) {
    if (word == "train" || absl::c_linear_search(kHeldOutSplits, word)) return word;
  }
  return "";
}

absl::StatusOr<std::vector<fs::path>> ChooseByNames(const fs::path& folder,
                                                    const std::vector<fs::path>& files,
                                                    const SplitChoice& choice) {
  std::map<std::string, std::vector<fs::path>> by_split;
  std::set<std::string> splits;
  for (const fs::path& file : files) {
    if (!IsDataFile(file)) continue;
    const std::string split = SplitInName(file.lexically_relative(folder), choice.name);
    by_split[split].push_back(file);
    if (!split.empty()) splits.insert(split);
  }
  if (by_split.empty())
    return InputError(folder.string(), " holds no ", absl::StrJoin(kDataExtensions, ", "),
                      " files");
  std::string split;
  if (!splits.empty()) {
    ASSIGN_OR_RETURN(split, ChooseSplit(folder, splits, choice));
  } else if (!choice.name.empty() && choice.name != "train") {
    return InputError("no file in ", folder.string(), " is named for the split ", choice.name);
  }
  ASSIGN_OR_RETURN(const auto chosen, KeepOneSplit(folder, by_split[split], split, choice));
  const std::set<fs::path> names(chosen.begin(), chosen.end());
  for (const fs::path& file : chosen) {
    if (Extension(file) != Extension(chosen[0])) {
      return InputError(folder.string(), " holds both ", Extension(chosen[0]), " and ",
                        Extension(file), " files. Name those to read, as in *", Extension(file));
    }
    if (const fs::path unpacked = fs::path(file).replace_extension(); names.contains(unpacked)) {
      return InputError(folder.string(), " holds both ", unpacked.filename().string(), " and ",
                        file.filename().string(), ". Name the one to read.");
    }
  }
  return chosen;
}

absl::StatusOr<std::vector<std::string>> ChooseByCard(const Json& configs,
                                                      const std::vector<std::string>& files,
                                                      const std::string& config_name,
                                                      const SplitChoice& choice) {
  const fs::path it = "it";  // What messages call the repository.
  ASSIGN_OR_RETURN(const Json config,
                   ChooseConfig(configs, config_name, choice.held_out ? "eval" : "dataset"));
  const fs::path folder = config.value("data_dir", "");
  const auto globs = GlobsOf(config);
  std::vector<std::string> chosen;
  if (globs.empty()) {
    std::vector<fs::path> inside;
    for (const std::string& file : files) {
      if (MatchesGlob((folder / "**").lexically_normal(), file)) inside.push_back(it / file);
    }
    ASSIGN_OR_RETURN(inside, ChooseByNames(it, inside, choice));
    for (const fs::path& file : inside) chosen.push_back(file.lexically_relative(it));
    return chosen;
  }
  std::set<std::string> splits;
  for (const auto& entry : globs) splits.insert(entry.first);
  ASSIGN_OR_RETURN(const std::string split, ChooseSplit(it, splits, choice));
  for (const std::string& glob : globs.at(split)) {
    std::ranges::copy_if(files, std::back_inserter(chosen), [&](const std::string& file) {
      return IsDataFile(file) && MatchesGlob((folder / glob).lexically_normal(), file);
    });
  }
  if (!chosen.empty()) return chosen;
  return InputError("its split ", split, " has no ", absl::StrJoin(kDataExtensions, ", "),
                    " files");
}

}  // namespace cohort
