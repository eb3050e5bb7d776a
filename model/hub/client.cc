#include "model/hub/client.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "model/hub/partial_blob.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/base/strings.h"

namespace cohort::hub {
namespace {

constexpr int kMaxFailures = 5;
// The hub's limits reset every five minutes.
constexpr absl::Duration kLongestWait = absl::Minutes(10);
constexpr char kWaitPayload[] = "cohort/requested-wait";
constexpr size_t kMaxListingBytes = 64 << 20;

std::string AdviceOnToken(const Settings& settings, bool refused) {
  if (settings.token_withheld)
    return "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which holds your token back";
  if (settings.token.empty()) return "set HF_TOKEN or run `hf auth login`";
  return refused
             ? "replace the token in " + settings.token_source + ", which the hub does not accept"
             : "check that the token in " + settings.token_source + " may read it";
}

absl::Status Refusal(const Response& response, const Settings& settings,
                     const Repository& repository, bool token_refused) {
  const std::string reason = response.Header("x-error-code");
  const std::string log_in = AdviceOnToken(settings, token_refused);
  if (reason == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat("the ", repository.kind, " is gated. Ask for access at ", settings.endpoint,
                     repository.Path(), ", and ", log_in, "."));
  }
  if (reason == "RevisionNotFound")
    return InputError("the hub has no such revision of the ", repository.kind);
  if (reason == "EntryNotFound") return InputError("the hub lists the file but does not have it");
  if (response.code == 401 || response.code == 403 || response.code == 404) {
    return absl::NotFoundError(absl::StrCat(
        "there is no such folder, and ", settings.endpoint, " has no such ", repository.kind,
        " (HTTP ", response.code, "). Check the name. If it is private, ", log_in, "."));
  }
  const bool limited = response.code == 429;
  absl::Status fault =
      Fault(settings.endpoint, " answered with HTTP ", response.code,
            limited && settings.token.empty() ? " (HF_TOKEN raises its rate limit)" : "");
  // Every reply has a RateLimit header, which says nothing about another kind of failure.
  if (const auto wait = response.RequestedWait();
      wait && (limited || response.headers.contains("retry-after"))) {
    fault.SetPayload(kWaitPayload, absl::Cord(absl::FormatDuration(*wait)));
  }
  return fault;
}

absl::StatusOr<Listing> ParseListing(const std::string& text) {
  const Json json = ParseJson(text).value_or(Json());
  if (!json.contains("sha") || !json["sha"].is_string() || !json.contains("siblings") ||
      !IsHash(json["sha"].get<std::string>())) {
    return Fault("the hub's answer is not a list of files");
  }
  Listing listing = {json["sha"].get<std::string>()};
  for (const Json& file : json["siblings"]) {
    if (file.contains("rfilename") && file["rfilename"].is_string()) {
      listing.files.insert(file["rfilename"].get<std::string>());
    }
  }
  return listing;
}

// Only the path of the link is taken, since a mirror may pass on the hub's own.
std::string NextPage(const Response& response) {
  const std::string links = response.Header("link");
  for (const absl::string_view link : absl::StrSplit(links, '<')) {
    const size_t begin = link.find("/api/");
    const size_t end = link.find('>');
    if (begin < end && absl::StrContains(link, "rel=\"next\""))
      return std::string(link.substr(begin, end - begin));
  }
  return "";
}

}  // namespace

Client::Client(const Settings& settings, const Cache& cache, Repository repository,
               std::function<bool()> cancelled)
    : settings_(settings),
      cache_(cache),
      repository_(std::move(repository)),
      cancelled_([this, cancelled = std::move(cancelled)] {
        const absl::MutexLock lock(&mutex_);
        return cancelled && cancelled();
      }) {}

absl::StatusOr<Response> Client::Ask(const Request& request) const {
  Settings used = settings_;
  if (token_refused_) used.token.clear();
  ASSIGN_OR_RETURN(Response response, Send(used, request));
  if (response.code == 401 && !used.token.empty()) {
    used.token.clear();
    ASSIGN_OR_RETURN(response, Send(used, request));
    if (!token_refused_.exchange(true) && response.code < 400) {
      LogWarning(repository_.id, ": the hub does not accept the token in ", settings_.token_source,
                 ", so it is read without one");
    }
  }
  if (response.code >= 400) return Refusal(response, settings_, repository_, token_refused_);
  return response;
}

absl::Status Client::Retry(const std::function<absl::Status(bool&)>& attempt) const {
  for (int failures = 1;; ++failures) {
    bool advanced = false;
    const absl::Status status = attempt(advanced);
    if (!absl::IsUnavailable(status) && !absl::IsDataLoss(status)) return status;
    if (advanced) failures = 1;
    if (failures == kMaxFailures) return Fault(status.message());
    absl::Duration requested;
    absl::ParseDuration(std::string(status.GetPayload(kWaitPayload).value_or(absl::Cord("0"))),
                        &requested);
    const std::string when = absl::FormatDuration(absl::Ceil(requested, absl::Seconds(1)));
    if (requested > kLongestWait) return Fault(status.message(), ", and asks for a wait of ", when);
    LogWarning(repository_.id, ": ", status.message(), ". Trying again",
               requested > absl::ZeroDuration() ? " in " + when : "", ".");
    // At least 0.25 s, and twice as long after each further failure.
    const absl::Duration wait = std::max(requested, absl::Milliseconds(250 << (failures - 1)));
    for (const absl::Time end = absl::Now() + wait; absl::Now() < end;) {
      if (cancelled_()) return absl::CancelledError("the download was cancelled");
      absl::SleepFor(absl::Milliseconds(50));
    }
  }
}

absl::StatusOr<Client::Page> Client::Get(const std::string& path, bool retry) const {
  Page page;
  const auto attempt = [&](bool&) -> absl::Status {
    page = {};
    const auto receive = [&](int, absl::string_view bytes) {
      absl::StrAppend(&page.body, bytes);
      return page.body.size() > kMaxListingBytes ? Fault("the list of files has no end")
                                                 : absl::OkStatus();
    };
    ASSIGN_OR_RETURN(const Response response, Ask({.path = path,
                                                   .timeout = settings_.metadata_timeout,
                                                   .receive = receive,
                                                   .cancelled = cancelled_}));
    page.next = NextPage(response);
    return absl::OkStatus();
  };
  bool advanced = false;
  RETURN_IF_ERROR(retry ? Retry(attempt) : attempt(advanced));
  return page;
}

absl::StatusOr<Listing> Client::List(const std::string& revision, bool retry) const {
  ASSIGN_OR_RETURN(const Page page,
                   Get(repository_.ApiPath() + "/revision/" + Escape(revision), retry));
  return ParseListing(page.body);
}

absl::StatusOr<Client::RemoteFile> Client::Describe(const std::string& commit,
                                                    const std::string& name) const {
  RemoteFile file = {name,
                     absl::StrCat(repository_.Path(), "/resolve/", commit, "/", Escape(name, "/"))};
  RETURN_IF_ERROR(Retry([&](bool&) -> absl::Status {
    ASSIGN_OR_RETURN(const Response response, Ask({.path = file.path,
                                                   .head = true,
                                                   .timeout = settings_.metadata_timeout,
                                                   .cancelled = cancelled_}));
    const auto linked_or = [&](const char* linked, const char* own) {
      return response.Header(response.headers.contains(linked) ? linked : own);
    };
    file.etag = std::string(absl::StripPrefix(linked_or("x-linked-etag", "etag"), "W/"));
    std::erase(file.etag, '"');
    const bool has_size =
        absl::SimpleAtoi(linked_or("x-linked-size", "content-length"), &file.size);
    if (!has_size || file.size < 0 || file.size > int64_t{1} << 44 ||
        !(IsHash(file.etag) || IsHash(file.etag, 64))) {
      return Fault("the hub gives no size or hash for ", name);
    }
    return absl::OkStatus();
  }));
  return file;
}

absl::Status Client::Download(const RemoteFile& file, Progress& progress) const {
  ASSIGN_OR_RETURN(PartialBlob blob, PartialBlob::Open(cache_.Blob(file.etag), file.size));
  int64_t counted = 0;
  int64_t furthest = blob.size();
  return Retry([&](bool& advanced) -> absl::Status {
    bool begun = false;
    const auto receive = [&](int code, absl::string_view bytes) {
      // A server that ignores the range sends the whole file.
      if (!std::exchange(begun, true) && code != 206) RETURN_IF_ERROR(blob.Restart());
      if (counted != blob.size()) progress.Skip(blob.size() - counted);
      counted = blob.size() + std::ssize(bytes);
      progress.Receive(std::ssize(bytes));
      return blob.Append(bytes);
    };
    absl::Status status;
    if (blob.size() < file.size) {
      status = Ask({.path = file.path,
                    .from_byte = blob.size(),
                    .timeout = settings_.download_timeout,
                    .receive = receive,
                    .cancelled = cancelled_})
                   .status();
    }
    advanced = blob.size() > furthest;
    furthest = std::max(furthest, blob.size());
    RETURN_IF_ERROR(status);
    return blob.size() < file.size ? Fault("the hub sent only a part") : blob.Finish();
  });
}

absl::Status Client::Add(const std::string& commit, const RemoteFile& file,
                         Progress& progress) const {
  // Long enough for the lock's holder to use up its own attempts.
  const absl::Duration patience = (kMaxFailures + 1) * settings_.download_timeout;
  ASSIGN_OR_RETURN(const File lock, cache_.LockBlob(file.etag, patience, cancelled_));
  if (IsFile(cache_.Blob(file.etag))) {
    progress.Skip(file.size);
  } else {
    RETURN_IF_ERROR(Download(file, progress));
  }
  return cache_.Link(commit, file.name, file.etag);
}

absl::Status Client::Fetch(const std::string& commit, const std::vector<std::string>& files,
                           int at_once) const {
  std::vector<RemoteFile> missing;
  int64_t bytes = 0;
  for (const std::string& name : files) {
    if (IsFile(cache_.Snapshot(commit) / name)) continue;
    ASSIGN_OR_RETURN(missing.emplace_back(), Describe(commit, name));
    bytes += missing.back().size;
  }
  Progress progress(absl::StrCat(Counted(std::ssize(missing), "file"), " of ", repository_.id),
                    bytes, settings_.show_progress);
  std::vector<absl::Status> results(missing.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < missing.size(); i = next++) {
      results[i] = Catching([&] { return Add(commit, missing[i], progress); });
      if (!results[i].ok()) next = missing.size();
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (std::ssize(helpers) + 1 < std::min<int64_t>(at_once, std::ssize(missing)))
      helpers.emplace_back(work);
    work();
  }
  for (size_t i = 0; i < missing.size(); ++i) {
    if (!results[i].ok()) return WithContext(results[i], missing[i].name);
  }
  return absl::OkStatus();
}

}  // namespace cohort::hub
