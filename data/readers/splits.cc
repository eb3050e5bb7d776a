#include "data/readers/splits.h"

#include <fnmatch.h>
#include <re2/re2.h>

#include <algorithm>
#include <functional>
#include <map>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

using Names = std::vector<std::string>;
using NamesBySplit = std::map<std::string, Names>;

// Of several formats in a split, the commonest is read, and of equally common ones the first here.
// The second names the format.
constexpr std::pair<absl::string_view, absl::string_view> kDataFormats[] = {
    {".parquet", "parquet"}, {".arrow", "arrow"}, {".jsonl", "json"}, {".json", "json"},
    {".csv", "table"},       {".tsv", "table"},   {".ndjson", "json"}};

struct KnownSplit {
  const char* name;
  Names words;
};

const std::vector<KnownSplit>& KnownSplits() {
  static const auto* const splits =
      new std::vector<KnownSplit>{{"train", {"train", "training"}},
                                  {"validation", {"validation", "valid", "dev", "val"}},
                                  {"test", {"test", "testing", "eval", "evaluation"}}};
  return *splits;
}

// The split that a word such as `dev` stands for, or nothing.
std::string SplitOfWord(const std::string& word) {
  for (const KnownSplit& split : KnownSplits()) {
    if (absl::c_linear_search(split.words, word)) return split.name;
  }
  return "";
}

absl::string_view FormatOf(const fs::path& path) {
  const std::string extension = Extension(path);
  for (const auto& [own, format] : kDataFormats) {
    if (own == extension) return format;
  }
  return "";
}

absl::Status NoDataFiles(absl::string_view where) {
  return InputError(where, " holds no .jsonl, .json, .csv, .tsv, .parquet or .arrow files");
}

// The datasets library unpacks these too, so they hold rows that must not be passed over.
bool IsPackedOtherwise(const fs::path& path) {
  const fs::path last = path.extension();
  return (last == ".bz2" || last == ".xz" || last == ".lz4" || last == ".zip") &&
         IsDataFile(path.stem());
}

bool HoldsRows(const std::string& file) {
  const fs::path path = file;
  for (const fs::path& folder : path.parent_path()) {
    if (folder.native().starts_with('.') || folder.native().starts_with("__")) return false;
  }
  return (IsDataFile(path) || IsPackedOtherwise(path)) && path.filename() != "config.json" &&
         path.filename() != "dataset_dict.json";
}

// Adds the files that have the word in their own name or in a folder's, in the library's order.
void AddNamedFor(const std::string& word, bool in_folder, const Names& files, Names& named) {
  const std::string quoted = RE2::QuoteMeta(word), mark = "[-._ 0-9]";
  const std::string start = "(^|/)" + quoted, middle = mark + quoted;
  const Names patterns = in_folder ? Names{start + "/", start + mark + "[^/]*/", middle + "/",
                                           middle + mark + "[^/]*/"}
                                   : Names{start + mark + "[^/]*$", middle + mark + "[^/]*$"};
  std::set<std::string> had(named.begin(), named.end());
  for (const std::string& text : patterns) {
    const RE2 pattern(text, RE2::Latin1);
    for (const std::string& file : files) {
      if (RE2::PartialMatch(file, pattern) && had.insert(file).second) named.push_back(file);
    }
  }
}

// The first of these that any file fits decides for all: data/SPLIT-00000-of-00002.parquet, the
// names of folders, and those of files. Empty if none does.
NamesBySplit SplitsByNames(const Names& files) {
  static const LazyRE2 kShard = {R"(data/([^/]+)-\d{5}-of-\d{5}[^/]*)"};
  NamesBySplit splits;
  for (const std::string& file : files) {
    if (std::string name; RE2::FullMatch(file, *kShard, &name)) splits[name].push_back(file);
  }
  for (const bool in_folder : {true, false}) {
    if (!splits.empty()) break;
    for (const KnownSplit& split : KnownSplits()) {
      for (const std::string& word : split.words)
        AddNamedFor(word, in_folder, files, splits[split.name]);
    }
    std::erase_if(splits, [](const auto& entry) { return entry.second.empty(); });
  }
  return splits;
}

// A job may also name a split that the library does not know by the word in its files' names, as
// `dev` or `hard`.
void AddSplitNamed(const std::string& wanted, const Names& files, NamesBySplit& splits) {
  const std::string known = SplitOfWord(wanted);
  if (wanted.empty() || wanted == known || splits.contains(wanted)) return;
  const Names among = splits.contains(known) ? splits[known] : files;
  Names named;
  for (const bool in_folder : {true, false}) {
    if (named.empty()) AddNamedFor(wanted, in_folder, among, named);
  }
  if (!named.empty()) splits[wanted] = std::move(named);
}

absl::StatusOr<Names> KeepOneFormat(const fs::path& folder, Names files) {
  std::map<std::string, int> counts;
  const std::set<std::string> all(files.begin(), files.end());
  for (const std::string& file : files) {
    ++counts[Extension(file)];
    const std::string unpacked = fs::path(file).replace_extension();
    if (all.contains(unpacked)) {
      return InputError(folder.string(), " holds both ", unpacked, " and ", file,
                        ". Name the one to read.");
    }
    if (IsPackedOtherwise(file))
      return InputError(folder.string(), " holds ", file, ". Unpack it, or use gzip or zstd.");
  }
  const auto* const commonest = std::ranges::max_element(
      kDataFormats, {}, [&](const auto& entry) { return counts[std::string(entry.first)]; });
  std::erase_if(files,
                [&](const std::string& file) { return FormatOf(file) != commonest->second; });
  return files;
}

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

absl::StatusOr<Json> ChooseConfig(const fs::path& folder, const Json& configs,
                                  const SplitChoice& choice) {
  const char* const setting = choice.held_out ? "eval" : "dataset";
  const std::string& wanted = choice.config;
  Names names;
  for (const Json& config : configs) {
    const std::string& name = names.emplace_back(config.value("config_name", "default"));
    const bool is_default =
        configs.size() == 1 || name == "default" || config.value("default", false);
    if (wanted.empty() ? is_default : name == wanted) return config;
  }
  if (names.empty() && (wanted.empty() || wanted == "default")) return Json::object();
  if (names.empty()) {
    return InputError(folder.string(), " has no card that lists configurations. Remove ", setting,
                      ".name.");
  }
  return InputError(folder.string(), " has the configurations ", absl::StrJoin(names, ", "),
                    ". Set ", setting, ".name to one of them.");
}

// Each list in a card may also be a single string. `spelt_out` gets the names without wildcards.
NamesBySplit SplitsByCard(const Json& config, const Names& files, NamesBySplit& spelt_out) {
  NamesBySplit splits;
  for (const Json& entry : config.value("data_files", Json::array())) {
    const bool named = entry.is_object();
    const std::string split = named ? entry.at("split") : Json("train");
    Names& own = splits[split];
    for (const std::string glob : named ? entry.at("path") : entry) {
      const fs::path pattern = fs::path(glob).lexically_normal();
      if (glob.find_first_of("*?[") == std::string::npos) spelt_out[split].push_back(pattern);
      const std::set<std::string> had(own.begin(), own.end());
      for (const std::string& file : files) {
        if (MatchesGlob(pattern, file) && !had.contains(file)) own.push_back(file);
      }
    }
  }
  return splits;
}

absl::StatusOr<SplitFiles> ChooseIn(const fs::path& folder, const Json& config, const Names& files,
                                    const SplitChoice& choice) {
  if (files.empty()) return NoDataFiles(folder.string());
  if (config.value("data_files", Json()).is_object()) {
    return InputError(folder.string(),
                      " has a card whose data_files are no list. Give each a split and a path.");
  }
  NamesBySplit spelt_out;
  NamesBySplit splits = SplitsByCard(config, files, spelt_out);
  const bool by_card = !splits.empty();
  if (!by_card) splits = SplitsByNames(files);
  // Files without a split's name are `train` to the library, but hold whatever the job says.
  const bool unnamed = splits.empty() && choice.name.empty();
  if (splits.empty()) splits["train"] = files;
  if (!by_card) AddSplitNamed(choice.name, files, splits);

  std::set<std::string> names, in_a_split;
  for (const auto& entry : splits) names.insert(entry.first);
  ASSIGN_OR_RETURN(const std::string split, unnamed ? "train" : ChooseSplit(folder, names, choice));
  SplitFiles found;
  ASSIGN_OR_RETURN(found.chosen, KeepOneFormat(folder, std::exchange(splits[split], {})));
  if (found.chosen.empty())
    return NoDataFiles(absl::StrCat(folder.string(), ": its split ", split));
  const std::set<std::string> chosen(found.chosen.begin(), found.chosen.end());
  for (const std::string& file : spelt_out[split]) {
    if (chosen.contains(file)) continue;
    return InputError(folder.string(), " has a card that names ", file,
                      ", which is missing or has another format than the rest of its split");
  }
  if (by_card) return found;
  splits[split] = found.chosen;
  for (const auto& [name, own] : splits) in_a_split.insert(own.begin(), own.end());
  std::ranges::set_difference(files, in_a_split, std::back_inserter(found.left_out));
  return found;
}

}  // namespace

std::string Extension(const fs::path& path) {
  const std::string last = absl::AsciiStrToLower(path.extension().native());
  return last == ".gz" || last == ".zst" ? absl::AsciiStrToLower(path.stem().extension().native())
                                         : last;
}

bool IsDataFile(const fs::path& path) {
  const std::string name = path.filename();
  return !FormatOf(path).empty() && !name.starts_with("dataset_info") && !name.starts_with('.');
}

bool NamesASplit(const std::string& name) { return !SplitsByNames({name + "/"}).empty(); }

absl::StatusOr<std::string> ChooseSplit(const fs::path& folder, const std::set<std::string>& splits,
                                        const SplitChoice& choice) {
  // A split that stands alone is taken unless its name says that it is for the other purpose.
  const auto fits = [&](const std::string& split) {
    if (!choice.name.empty()) return split == choice.name;
    const std::string known = SplitOfWord(split);
    if (splits.size() > 1) return !known.empty() && (known == "train") != choice.held_out;
    const NamesBySplit said = SplitsByNames({split + "/"});
    return said.empty() || said.contains("train") != choice.held_out;
  };
  if (absl::c_count_if(splits, fits) == 1) return *absl::c_find_if(splits, fits);
  const char* const setting = choice.held_out ? "eval" : "dataset";
  if (splits.size() > 1 || !choice.name.empty()) {
    return InputError(folder.string(), " has the splits ", absl::StrJoin(splits, ", "), ". Set ",
                      setting, ".split to one of them.");
  }
  if (choice.held_out || splits.empty())
    return InputError(folder.string(), " has no held-out split. Give other rows as eval.path.");
  return InputError(folder.string(), " has only the split ", *splits.begin(),
                    ". Give the training rows' own files as dataset.path, or to train on that "
                    "split, set dataset.split: ",
                    *splits.begin(), ".");
}

absl::StatusOr<SplitFiles> ChooseFilesOf(const fs::path& folder, const Json& configs, Names files,
                                         const SplitChoice& choice) {
  std::erase_if(files, std::not_fn(HoldsRows));
  std::ranges::sort(files);
  try {
    ASSIGN_OR_RETURN(const Json config, ChooseConfig(folder, configs, choice));
    const fs::path inner = (fs::path(config.value("data_dir", ".")) / "").lexically_normal();
    const std::string start = inner == "." ? "" : inner.string();
    std::erase_if(files, [&](const std::string& file) { return !file.starts_with(start); });
    for (std::string& file : files) file.erase(0, start.size());
    ASSIGN_OR_RETURN(SplitFiles found, ChooseIn(folder, config, files, choice));
    for (Names* names : {&found.chosen, &found.left_out}) {
      for (std::string& file : *names) file.insert(0, start);
    }
    return found;
  } catch (const Json::exception&) {
    return InputError(folder.string(), " has a card whose configs are not as the hub takes them");
  }
}

absl::StatusOr<Names> ChooseByCard(const Json& configs, const Names& files,
                                   const std::string& config_name, const SplitChoice& choice) {
  ASSIGN_OR_RETURN(SplitFiles found, ChooseFilesOf("it", configs, files,
                                                   {choice.name, choice.held_out, config_name}));
  return std::move(found.chosen);
}

}  // namespace cohort
