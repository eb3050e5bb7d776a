#include "services/monitor/page.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "monitor_assets.h"
#include "runtime/base/json.h"
#include "runtime/base/version.h"

namespace cohort {
namespace {

constexpr size_t kMaxJobsShown = 50;

}  // namespace

Json SnapshotToJson(const Snapshot& now) {
  Json ranks = Json::array(), workers = Json::array(), jobs = Json::array();
  for (const v1::RankStatus& rank : now.cluster.ranks()) {
    ranks.push_back({{"rank", rank.rank()},
                     {"device", rank.device()},
                     {"tokens", rank.tokens()},
                     {"compute_seconds", rank.compute_seconds()},
                     {"wait_seconds", rank.wait_seconds()},
                     {"host_bytes", rank.memory().host_bytes()},
                     {"gpu_bytes", rank.memory().gpu_bytes()}});
  }
  for (const v1::WorkerStatus& worker : now.cluster.workers()) {
    workers.push_back({{"name", worker.name()},
                       {"device", worker.device()},
                       {"policy_version", worker.policy_version()},
                       {"decoding", worker.decoding()},
                       {"cache_use", worker.cache_use()},
                       {"generated_tokens", worker.generated_tokens()},
                       {"host_bytes", worker.memory().host_bytes()},
                       {"gpu_bytes", worker.memory().gpu_bytes()}});
  }
  for (const JobSummary& job : now.jobs) {
    if (jobs.size() == kMaxJobsShown) break;
    jobs.push_back({{"id", job.id},
                    {"name", job.name},
                    {"model", job.model},
                    {"state", job.state},
                    {"step", job.step},
                    {"total_steps", job.total_steps}});
  }
  return {{"version", Version()},
          {"time", absl::ToUnixSeconds(absl::Now())},
          {"role", now.role},
          {"health", now.health},
          {"phase", now.cluster.phase()},
          {"ranks", std::move(ranks)},
          {"workers", std::move(workers)},
          {"jobs", std::move(jobs)}};
}

std::string RenderPage(const Json& data) {
  // Only a "<" can end the element that holds the data. What is put in is not searched again.
  return absl::StrReplaceAll(
      assets::kHtml,
      {{"{{hash}}", absl::Base64Escape(absl::HexStringToBytes(assets::kScriptSha256))},
       {"{{style}}", assets::kStyle},
       {"{{script}}", assets::kScript},
       {"{{data}}", absl::StrReplaceAll(DumpJson(data), {{"<", "\\u003c"}})}});
}

}  // namespace cohort
