#include "services/monitor/page.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "monitor_assets.h"
#include "runtime/base/json.h"
#include "runtime/base/version.h"
#include "services/jobs/job_state.h"

namespace cohort {
namespace {

constexpr size_t kMaxJobsShown = 100;

Json CurveToJson(const v1::Curve& curve) {
  Json steps = Json::array(), values = Json::array();
  for (const v1::Point& point : curve.points()) {
    steps.push_back(point.step());
    values.push_back(point.value());
  }
  return {{"steps", steps}, {"values", values}, {"last", values.empty() ? Json() : values.back()}};
}

Json SummaryOf(const v1::Job& job) {
  Json summary = {{"id", job.id()},
                  {"name", job.spec().run_name()},
                  {"user", job.user()},
                  {"sweep", job.sweep()},
                  {"model", job.spec().model()},
                  {"state", StateName(job.state())},
                  {"step", job.step()},
                  {"total_steps", job.total_steps()},
                  {"training", CurveToJson(job.training_curve())},
                  {"held_out", CurveToJson(job.held_out_curve())}};
  if (const v1::Point* const best = BestOf(job)) {
    summary["best"] = {{"step", best->step()},
                       {"value", best->value()},
                       {"of", job.has_best_held_out_reward() ? "reward" : "loss"}};
  }
  return summary;
}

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
  for (const v1::Job& job : now.jobs) {
    if (jobs.size() < kMaxJobsShown || job.state() == v1::Job::RUNNING)
      jobs.push_back(SummaryOf(job));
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
