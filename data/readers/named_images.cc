#include "data/readers/named_images.h"

#include <re2/re2.h>

#include <climits>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "runtime/base/hash.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"
#include "runtime/base/thread_pool.h"

namespace cohort {
namespace {

constexpr int64_t kMostImageRows = 100'000;
constexpr int64_t kMostImageBytes = int64_t{1} << 30;
// After so many images inside rows and no name, the rest are not decoded to look for one.
constexpr int kEnoughEmbedded = 64;
// They mostly wait for the disk.
constexpr int kImageReaders = 16;

struct NamedImages {
  // `of_image` says that a key above the value speaks of images, so a name needs no extension.
  void Find(const Json& value, bool of_image) {
    if (value.is_string()) return FindInText(value.get_ref<const std::string&>(), of_image);
    if (value.is_binary() || (value.contains("bytes") && value["bytes"].is_binary())) {
      ++embedded;
    } else if (value.is_structured()) {
      of_image = of_image || (value.contains("type") && value["type"] == "image");
      for (const auto& [key, inner] : value.items())
        Find(inner, of_image || absl::StrContains(key, "image"));
    }
  }

  void FindInText(absl::string_view text, bool of_image) {
    static const LazyRE2 kImageName = {R"((?i)[^\n]*\.(png|jpe?g|jfif|webp|gif|bmp|tiff?))"};
    text = absl::StripAsciiWhitespace(text);
    if (absl::StartsWith(text, "[")) {
      // Messages and lists may be stored as JSON.
      if (const auto list = ParseJson(text); list.ok()) return Find(*list, of_image);
    }
    if (text.size() >= PATH_MAX || absl::StartsWith(text, "data:")) {
      embedded += of_image ? 1 : 0;
      return;
    }
    const std::string name(absl::StripPrefix(text, "file://"));
    if ((of_image || RE2::FullMatch(name, *kImageName)) && seen.insert(folder / name).second)
      files.push_back(folder / name);
  }

  fs::path folder;  // Of the row's file.
  std::vector<fs::path> files;
  std::set<fs::path> seen;
  int64_t embedded = 0;
};

}  // namespace

absl::StatusOr<uint64_t> NamedImagesChecksum(const Dataset& dataset, const PathPolicy& policy,
                                             const std::function<bool()>& cancelled) {
  const absl::Status stopped = absl::CancelledError("stopped while reading the images");
  NamedImages named;
  const int64_t stride = (dataset.size() + kMostImageRows - 1) / kMostImageRows;
  for (int64_t row = 0; row < dataset.size(); row += stride) {
    if (cancelled()) return stopped;
    if (named.embedded >= kEnoughEmbedded && named.files.empty()) break;
    named.folder = dataset.FileOf(row).parent_path();
    const absl::StatusOr<Json> columns = dataset.ReadInPass(row);
    if (columns.ok()) named.Find(*columns, false);
    if (!absl::IsInvalidArgument(columns.status())) RETURN_IF_ERROR(columns.status());
  }

  const int64_t share = kMostImageBytes / std::max<int64_t>(std::ssize(named.files), 1);
  ThreadPool readers(named.files.empty() ? 1 : kImageReaders);
  std::vector<std::future<absl::StatusOr<uint64_t>>> sums;
  for (const fs::path& path : named.files) {
    sums.push_back(readers.Run([&path, &policy, share]() -> absl::StatusOr<uint64_t> {
      if (!policy.Check(path).ok() || !IsFile(path)) return 0;
      ASSIGN_OR_RETURN(const SourceFile file, SourceFile::Examine(path));
      return file.SampledChecksum(share, std::min<int64_t>(share / 4, 256 << 10));
    }));
  }
  uint64_t all = 0;
  for (auto& future : sums) {
    if (cancelled()) return stopped;
    const absl::StatusOr<uint64_t> sum = future.get();
    if (ExitCode(sum.status()) == 1) return sum.status();
    // A file that cannot be opened makes a bad row, which is reported where it is read.
    const uint64_t own = sum.value_or(0);
    all = Checksum(&own, sizeof(own), all);
  }
  return all;
}

}  // namespace cohort
