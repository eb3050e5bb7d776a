#pragma once

#include <atomic>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/hub/cache.h"
#include "model/hub/http.h"
#include "model/hub/progress.h"
#include "model/hub/settings.h"

namespace cohort::hub {

struct Listing {
  std::string commit;
  std::set<std::string> files;
};

// Talks to the hub about one repository, and tries again after a passing fault.
class Client {
 public:
  // The references must outlive the client. `cancelled` may be empty, and need not be thread-safe.
  Client(const Settings& settings, const Cache& cache, Repository repository,
         std::function<bool()> cancelled);

  absl::StatusOr<Listing> List(const std::string& revision, bool retry) const;

  struct Page {
    std::string body;
    std::string next;  // The path of the next page. Empty on the last.
  };
  // `path` follows the endpoint.
  absl::StatusOr<Page> Get(const std::string& path, bool retry) const;

  // Adds those of `files` that the commit's snapshot lacks, `at_once` at a time and in order.
  absl::Status Fetch(const std::string& commit, const std::vector<std::string>& files,
                     int at_once) const;

  struct RemoteFile {
    std::string name;
    std::string path;  // After the endpoint.
    std::string etag;
    int64_t size = 0;
  };
  absl::StatusOr<RemoteFile> Describe(const std::string& commit, const std::string& name) const;

 private:
  // A response with an error code becomes an error. The hub refuses even a public file to a token
  // that has expired, so such a request is made again without it.
  absl::StatusOr<Response> Ask(const Request& request) const;
  // `attempt` sets its argument if it got further than any attempt before.
  absl::Status Retry(const std::function<absl::Status(bool& advanced)>& attempt) const;
  absl::Status Download(const RemoteFile& file, Progress& progress) const;
  absl::Status Add(const std::string& commit, const RemoteFile& file, Progress& progress) const;

  const Settings& settings_;
  const Cache& cache_;
  const Repository repository_;
  mutable std::atomic<bool> token_refused_ = false;
  absl::Mutex mutex_;  // For the calls of the caller's `cancelled`.
  const std::function<bool()> cancelled_;
};

}  // namespace cohort::hub
