#pragma once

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

// Talks to the hub about one model, and tries again after a passing fault.
class Client {
 public:
  // The references must outlive the client. `cancelled` is called from several threads.
  Client(const Settings& settings, const Cache& cache, std::string id,
         std::function<bool()> cancelled)
      : settings_(settings), cache_(cache), id_(std::move(id)), cancelled_(std::move(cancelled)) {}

  absl::StatusOr<Listing> List(const std::string& revision, bool retry) const;

  // Adds those of `files` that the commit's snapshot lacks, `at_once` at a time and in order.
  absl::Status Fetch(const std::string& commit, const std::vector<std::string>& files,
                     int at_once) const;

 private:
  struct RemoteFile {
    std::string name;
    std::string path;  // After the endpoint.
    std::string etag;
    int64_t size = 0;
  };

  // A response with an error code becomes an error.
  absl::StatusOr<Response> Ask(const Request& request) const;
  // `attempt` sets its argument if it got further than any attempt before.
  absl::Status Retry(const std::function<absl::Status(bool& advanced)>& attempt) const;
  absl::StatusOr<RemoteFile> Describe(const std::string& commit, const std::string& name) const;
  absl::Status Download(const RemoteFile& file, Progress& progress) const;
  absl::Status Add(const std::string& commit, const RemoteFile& file, Progress& progress) const;

  const Settings& settings_;
  const Cache& cache_;
  const std::string id_;
  const std::function<bool()> cancelled_;
};

}  // namespace cohort::hub
