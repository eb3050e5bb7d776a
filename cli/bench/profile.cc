#include "cli/bench/profile.h"

#include <c10/util/Type.h>
#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <re2/re2.h>

#include <algorithm>
#include <map>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "cohort/v1/profile.pb.h"
#include "runtime/base/files.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

constexpr absl::Duration kLongestWriteDelay = absl::Seconds(60);
constexpr size_t kMostTableRows = 25, kMostNameLength = 90;

// The activities of one stretch of time.
class ProfileWindow {
 public:
  ProfileWindow(absl::Time begin, absl::Time end)
      : begin_(absl::ToUnixNanos(begin)), end_(absl::ToUnixNanos(end)) {}

  // Adds nothing, and returns false, unless the file has been written since `now`.
  absl::StatusOr<bool> Read(const fs::path& path, absl::Time now) {
    ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDONLY));
    google::protobuf::io::FileInputStream stream(file.fd());
    const size_t before = activities_.size();
    std::vector<int> entry_of;
    for (v1::ProfilePart part;
         google::protobuf::util::ParseDelimitedFromZeroCopyStream(&part, &stream, nullptr);
         part.Clear()) {
      for (const std::string& name : part.new_names()) entry_of.push_back(EntryOf(name));
      for (int i = 0; i < part.names_size(); ++i) {
        if (part.ends(i) < begin_ || part.begins(i) >= end_) continue;
        activities_.push_back({entry_of[part.names(i)], std::max(part.begins(i), begin_),
                               std::min(part.ends(i), end_)});
      }
      if (part.until() >= absl::ToUnixNanos(now)) return true;
    }
    activities_.resize(before);
    return false;
  }

  std::vector<ProfileEntry> Finish() && {
    ShareTime(activities_, entries_);
    std::erase_if(entries_, [](const ProfileEntry& entry) { return entry.calls == 0; });
    std::ranges::sort(entries_, std::greater(), &ProfileEntry::seconds);
    return std::move(entries_);
  }

 private:
  int EntryOf(const std::string& symbol) {
    const auto [number, is_new] = numbers_.try_emplace(PlainKernelName(symbol), entries_.size());
    if (is_new) entries_.push_back({number->first});
    return number->second;
  }

  const int64_t begin_, end_;
  std::map<std::string, int> numbers_;
  std::vector<ProfileEntry> entries_;
  std::vector<Activity> activities_;
};

}  // namespace

void ShareTime(std::span<const Activity> activities, std::span<ProfileEntry> entries) {
  struct Edge {
    int64_t time;
    int entry, change;
  };
  std::vector<Edge> edges;
  for (const auto& [entry, begin, end] : activities) {
    ++entries[entry].calls;
    edges.insert(edges.end(), {{begin, entry, 1}, {end, entry, -1}});
  }
  std::ranges::sort(edges, {}, &Edge::time);
  double share = 0;  // What an activity would have had by now, had it run from the start.
  int64_t now = 0, running = 0;
  for (const auto& [time, entry, change] : edges) {
    if (running > 0) share += 1e-9 * static_cast<double>(time - now) / static_cast<double>(running);
    entries[entry].seconds -= change * share;
    running += change;
    now = time;
  }
}

std::string PlainKernelName(const std::string& symbol) {
  std::string name = symbol.starts_with("_Z") ? c10::demangle(symbol.c_str()) : symbol;
  if (!name.ends_with(')')) return name;
  RE2::GlobalReplace(&name, R"(^void |(\w+|\(anonymous namespace\))::)", "");
  size_t end = name.size();
  for (int depth = 0; end > 0 && (depth > 0 || end == name.size()); --end) {
    depth += (name[end - 1] == ')') - (name[end - 1] == '(');
  }
  return name.substr(0, end);
}

absl::StatusOr<std::vector<ProfileEntry>> ReadProfile(const fs::path& folder, absl::Time begin,
                                                      absl::Time end) {
  const absl::Time now = absl::Now();
  ProfileWindow window(begin, end);
  for (const fs::path& path : fs::directory_iterator(folder)) {
    while (true) {
      ASSIGN_OR_RETURN(const bool is_whole, window.Read(path, now));
      if (is_whole) break;
      if (absl::Now() > now + kLongestWriteDelay)
        return Fault("process ", path.filename().native(), " did not write its profile in ",
                     absl::FormatDuration(kLongestWriteDelay));
      absl::SleepFor(absl::Milliseconds(100));
    }
  }
  return std::move(window).Finish();
}

std::string ProfileTable(std::span<const ProfileEntry> entries, double step_seconds) {
  std::string table = absl::StrFormat("%9s %6s %9s  %s", "seconds", "share", "calls", "name");
  const auto add = [&](const ProfileEntry& entry) {
    absl::StrAppendFormat(
        &table, "\n%9.4f %5.1f%% %9s  %s", entry.seconds, 100 * entry.seconds / step_seconds,
        entry.calls > 0 ? absl::StrCat(entry.calls) : "", entry.name.substr(0, kMostNameLength));
  };
  ProfileEntry rest, idle = {"outside any op or kernel", 0, step_seconds};
  for (size_t i = 0; i < entries.size(); ++i) {
    idle.seconds -= entries[i].seconds;
    if (i < kMostTableRows) {
      add(entries[i]);
      continue;
    }
    rest = {absl::StrCat(i + 1 - kMostTableRows, " smaller ones"), rest.calls + entries[i].calls,
            rest.seconds + entries[i].seconds};
  }
  if (rest.calls > 0) add(rest);
  add(idle);
  return table;
}

}  // namespace cohort
