#include "services/monitor/monitor.h"

#include <unistd.h>

#include <utility>

#include "absl/synchronization/mutex.h"
#include "job/methods.h"
#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/machine/readings.h"
#include "services/monitor/history.h"
#include "services/monitor/http_server.h"
#include "services/monitor/page.h"
#include "services/monitor/prometheus_metrics.h"

namespace cohort {

// The callbacks are never called with the lock held, since they take locks of their own.
class Monitor::Impl {
 public:
  explicit Impl(Options options) : options_(std::move(options)) {}

  absl::Status Serve() {
    if (options_.http_address.empty()) return absl::OkStatus();
    using Reply = HttpServer::Reply;
    std::vector<HttpServer::Route> routes = {
        {"/healthz", true, [this] { return Probe(/*loading_passes=*/true); }},
        {"/readyz", true, [this] { return Probe(/*loading_passes=*/false); }},
        {"/metrics", options_.access.default_token,
         [this] { return Reply{200, "text/plain; version=0.0.4", Scrape()}; }},
        {"/", false, [this] { return Reply{200, "text/html", RenderPage(PageData(true))}; }},
        {"/report.json", false,
         [this] { return Reply{200, "application/json", DumpJson(PageData(true))}; }},
    };
    ASSIGN_OR_RETURN(server_,
                     HttpServer::Start(options_.http_address, options_.access, std::move(routes)));
    return absl::OkStatus();
  }

  void BeginJob(const std::string& id, const v1::JobSpec& spec, SaveReport save) {
    const absl::MutexLock lock(&mutex_);
    job_ = {.id = id, .spec = spec, .save = std::move(save), .state = "running"};
    metrics_.BeginJob(spec);
  }

  void Record(const v1::JobEvent& event) {
    if (event.has_resumed_from()) LoadHistory(event.resumed_from());
    const v1::ClusterStatus cluster = event.has_step() ? Cluster() : v1::ClusterStatus();
    {
      const absl::MutexLock lock(&mutex_);
      metrics_.Record(event);
      job_.history.Record(event);
      if (event.has_step()) job_.cluster = cluster;
      if (event.has_step() || event.has_evaluation()) job_.advanced = true;
    }
    if (event.has_checkpoint()) Save();
  }

  void EndJob(const absl::Status& result) {
    {
      const absl::MutexLock lock(&mutex_);
      job_.state = result.ok() ? "succeeded" : absl::IsCancelled(result) ? "stopped" : "failed";
      if (job_.state == "failed") job_.error = std::string(result.message());
      metrics_.EndJob(job_.state);
    }
    Save();
  }

  void Announce() const {
    if (port() == 0) return;
    LogInfo("the page and /metrics are on port ", port());
    if (!options_.access.default_token || options_.role != "leader") return;
    // A log may be read by others, so only a terminal gets the token.
    if (::isatty(STDERR_FILENO) == 0)
      return LogInfo("the page's password is in ", DefaultTokenFile().string());
    const Address address = {Address::Parse(options_.http_address)->host, port()};
    LogInfo("open http", options_.access.tls() ? "s" : "", "://cohort:", options_.access.token, "@",
            address.ToString(), "/");
  }

  int port() const { return server_ == nullptr ? 0 : server_->port(); }

 private:
  struct Job {
    std::string id;
    v1::JobSpec spec;
    SaveReport save;
    std::string state;  // Empty before the first job.
    std::string error;
    History history;
    v1::ClusterStatus cluster;  // At the last step, since the workers leave before the job ends.
    bool advanced = false;
  };

  v1::ClusterStatus Cluster() const {
    return options_.status ? options_.status() : v1::ClusterStatus();
  }

  std::string Health(const v1::ClusterStatus& cluster) const {
    const bool loading = cluster.phase() == "starting" || cluster.phase() == "loading";
    const absl::Duration limit = loading ? options_.stuck_loading_after : options_.stuck_after;
    if (absl::Seconds(cluster.seconds_since_progress()) > limit) return "stuck";
    return loading ? "loading" : "ready";
  }

  HttpServer::Reply Probe(bool loading_passes) const {
    const std::string health = Health(Cluster());
    const bool passes = health == "ready" || (health == "loading" && loading_passes);
    return {passes ? 200 : 503, "text/plain", health + "\n"};
  }

  Snapshot Look() const {
    Snapshot now{.role = options_.role, .cluster = Cluster()};
    now.health = Health(now.cluster);
    if (options_.jobs) now.jobs = options_.jobs();
    return now;
  }

  std::string Scrape() const {
    Snapshot now = Look();
    now.gpus.assign(options_.machine.gpus().begin(), options_.machine.gpus().end());
    for (v1::GpuReading& gpu : now.gpus) Nvml::Get().Refresh(gpu);
    const absl::MutexLock lock(&mutex_);
    return metrics_.Render(now);
  }

  // A saved page belongs to its job's owner, so it leaves the service's other jobs out.
  Json PageData(bool live) const {
    Snapshot now = live ? Look() : Snapshot{.role = options_.role};
    const absl::MutexLock lock(&mutex_);
    if (!live) now.cluster = job_.cluster;
    Json data = SnapshotToJson(now);
    data["live"] = live;
    if (job_.state.empty()) return data;
    Json& job = data["job"] = job_.history.ToJson();
    job["id"] = job_.id;
    job["state"] = job_.state;
    job["error"] = job_.error;
    job["model"] = job_.spec.model();
    job["method"] = std::string(MethodOf(job_.spec).name);
    job["prompts_per_step"] = job_.spec.prompts_per_step();
    job["num_generations"] = job_.spec.num_generations();
    job["loss_type"] = job_.spec.loss_type();
    job["lora_rank"] = job_.spec.lora().r();
    job["log_completions"] = job_.spec.log_completions();
    return data;
  }

  // Reads outside the lock, as a long job's files take a while.
  void LoadHistory(int last_step) {
    History history;
    fs::path folder;
    {
      const absl::MutexLock lock(&mutex_);
      history = job_.history;
      folder = job_.spec.output_dir();
    }
    history.Load(folder, last_step);
    const absl::MutexLock lock(&mutex_);
    job_.history = std::move(history);
  }

  void Save() const {
    SaveReport save;
    {
      const absl::MutexLock lock(&mutex_);
      if (job_.history.empty() || !job_.save) return;
      save = job_.save;
      // A run that trained nothing knows less than the report that an earlier run left.
      if (!job_.advanced && IsFile(fs::path(job_.spec.output_dir()) / "report.html")) return;
    }
    if (const absl::Status saved = save(RenderPage(PageData(false))); !saved.ok()) {
      LogWarning("the report was not saved: ", saved.message());
    }
  }

  const Options options_;
  mutable absl::Mutex mutex_;
  PrometheusMetrics metrics_ ABSL_GUARDED_BY(mutex_);
  Job job_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<HttpServer> server_;  // Last, so that it stops first.
};

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(Options options) {
  auto impl = std::make_unique<Impl>(std::move(options));
  RETURN_IF_ERROR(impl->Serve());
  return std::unique_ptr<Monitor>(new Monitor(std::move(impl)));
}

Monitor::Monitor(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Monitor::~Monitor() = default;

void Monitor::BeginJob(const std::string& id, const v1::JobSpec& spec, SaveReport save) {
  impl_->BeginJob(id, spec, std::move(save));
}
void Monitor::Record(const v1::JobEvent& event) { impl_->Record(event); }
void Monitor::EndJob(const absl::Status& result) { impl_->EndJob(result); }
void Monitor::Announce() const { impl_->Announce(); }
int Monitor::port() const { return impl_->port(); }

}  // namespace cohort
