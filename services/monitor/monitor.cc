#include "services/monitor/monitor.h"

#include <unistd.h>

#include <list>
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
    using Request = HttpServer::Request;
    std::vector<HttpServer::Route> routes = {
        {"/healthz", true, [this](const Request&) { return Probe(/*loading_passes=*/true); }},
        {"/readyz", true, [this](const Request&) { return Probe(/*loading_passes=*/false); }},
        {"/metrics", options_.access.default_token && !options_.access.users,
         [this](const Request& request) { return Scrape(request); }},
        {"/", false, [this](const Request& request) { return Page(request, /*as_html=*/true); }},
        {"/report.json", false,
         [this](const Request& request) { return Page(request, /*as_html=*/false); }},
    };
    ASSIGN_OR_RETURN(server_,
                     HttpServer::Start(options_.http_address, options_.access, std::move(routes)));
    return absl::OkStatus();
  }

  void BeginJob(const v1::Job& job, SaveReport save) {
    const absl::MutexLock lock(&mutex_);
    int finished = 0;
    jobs_.remove_if([&](const Job& other) {
      return other.id == job.id() || (other.state != "running" && ++finished > kMostFinished);
    });
    jobs_.push_front({.id = job.id(),
                      .user = job.user(),
                      .spec = job.spec(),
                      .slot = metrics_.BeginJob(job),
                      .save = std::move(save)});
  }

  void Record(const std::string& id, const v1::JobEvent& event) {
    if (event.has_resumed_from()) LoadHistory(id, event.resumed_from());
    const v1::ClusterStatus cluster = event.has_step() ? Cluster() : v1::ClusterStatus();
    {
      const absl::MutexLock lock(&mutex_);
      Job& job = Find(id);
      metrics_.Record(job.slot, event);
      job.history.Record(event);
      if (event.has_step()) job.cluster = cluster;
      if (event.has_step() || event.has_evaluation()) job.advanced = true;
    }
    if (event.has_checkpoint()) Save(Copy(id));
  }

  void EndJob(const std::string& id, const absl::Status& result) {
    mutex_.Lock();
    Job& job = Find(id);
    job.state = result.ok() ? "succeeded" : absl::IsCancelled(result) ? "stopped" : "failed";
    if (job.state == "failed") job.error = std::string(result.message());
    metrics_.EndJob(job.slot, job.state);
    const Job ended = job;
    mutex_.Unlock();
    Save(ended);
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
  using Reply = HttpServer::Reply;

  // The page has the details of the running jobs, and of this many others.
  static constexpr int kMostFinished = 8;

  struct Job {
    std::string id, user;
    v1::JobSpec spec;
    int slot = 0;
    SaveReport save;
    std::string state = "running";
    std::string error;
    History history;
    v1::ClusterStatus cluster;  // At the last step, since the workers leave before the job ends.
    bool advanced = false;
  };

  Job& Find(const std::string& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return *std::ranges::find(jobs_, id, &Job::id);
  }

  Job Copy(const std::string& id) {
    const absl::MutexLock lock(&mutex_);
    return Find(id);
  }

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

  Snapshot Look(const std::string& user) const {
    Snapshot now{.role = options_.role, .cluster = Cluster()};
    now.health = Health(now.cluster);
    if (options_.jobs) now.jobs = options_.jobs(user);
    return now;
  }

  Reply Scrape(const HttpServer::Request& request) const {
    if (request.user && request.user->role == User::kUser)
      return {403, "text/plain", "The metrics cover every user, so they need another role.\n"};
    Snapshot now = Look("");
    if (options_.usage) now.usage = options_.usage();
    if (options_.last_failure) now.last_failure = options_.last_failure();
    now.gpus.assign(options_.machine.gpus().begin(), options_.machine.gpus().end());
    for (v1::GpuReading& gpu : now.gpus) Nvml::Get().Refresh(gpu);
    const absl::MutexLock lock(&mutex_);
    return {200, "text/plain; version=0.0.4", metrics_.Render(now)};
  }

  void ForgetDeleted() {
    if (!options_.is_deleted) return;
    std::vector<std::string> ids;
    mutex_.Lock();
    for (const Job& job : jobs_) ids.push_back(job.id);
    mutex_.Unlock();
    std::erase_if(ids, std::not_fn(options_.is_deleted));
    const absl::MutexLock lock(&mutex_);
    jobs_.remove_if([&](const Job& job) { return std::ranges::count(ids, job.id) > 0; });
  }

  // Without ?job=ID, it shows the last to start, and one that runs before one that has ended.
  Reply Page(const HttpServer::Request& request, bool as_html) {
    const User& user = *request.user;
    if (user.role == User::kWorker) return {403, "text/plain", "A worker has no page.\n"};
    ForgetDeleted();
    const Snapshot now = Look(user.is_admin() ? "" : user.name);
    Json data = SnapshotToJson(now);
    data["live"] = true;
    const auto named = request.query.find("job");
    const bool any = named == request.query.end();
    const absl::MutexLock lock(&mutex_);
    const Job* shown = nullptr;
    for (const Job& job : jobs_) {
      if (!user.MaySee(job.user) || !(any || job.id == named->second)) continue;
      if (shown == nullptr || (job.state == "running" && shown->state != "running")) shown = &job;
    }
    if (shown != nullptr) data["job"] = ToJson(*shown);
    if (!any) data["chosen"] = named->second;
    if (!any && shown == nullptr && std::ranges::count(now.jobs, named->second, &v1::Job::id) == 0)
      return {404, "text/plain", "There is no such job among the recent ones.\n"};
    return as_html ? Reply{200, "text/html", RenderPage(data)}
                   : Reply{200, "application/json", DumpJson(data)};
  }

  static Json ToJson(const Job& job) {
    Json data = job.history.ToJson();
    data.update({{"id", job.id},
                 {"state", job.state},
                 {"error", job.error},
                 {"model", job.spec.model()},
                 {"method", std::string(MethodOf(job.spec).name)},
                 {"prompts_per_step", job.spec.prompts_per_step()},
                 {"num_generations", job.spec.num_generations()},
                 {"loss_type", job.spec.loss_type()},
                 {"lora_rank", job.spec.lora().r()},
                 {"log_completions", job.spec.log_completions()}});
    return data;
  }

  // Reads outside the lock, as a long job's files take a while.
  void LoadHistory(const std::string& id, int last_step) {
    Job job = Copy(id);
    job.history.Load(job.spec.output_dir(), last_step);
    const absl::MutexLock lock(&mutex_);
    Find(id).history = std::move(job.history);
  }

  // A saved page belongs to its job's owner, so it leaves the service's other jobs out.
  void Save(const Job& job) const {
    if (job.history.empty() || !job.save) return;
    // A run that trained nothing knows less than the report that an earlier run left.
    if (!job.advanced && IsFile(fs::path(job.spec.output_dir()) / "report.html")) return;
    Json data = SnapshotToJson({.role = options_.role, .cluster = job.cluster});
    data["live"] = false;
    data["job"] = ToJson(job);
    if (const absl::Status saved = job.save(RenderPage(data)); !saved.ok()) {
      LogWarning("the report was not saved: ", saved.message());
    }
  }

  const Options options_;
  mutable absl::Mutex mutex_;
  PrometheusMetrics metrics_ ABSL_GUARDED_BY(mutex_);
  std::list<Job> jobs_ ABSL_GUARDED_BY(mutex_);  // The last to start is first.
  std::unique_ptr<HttpServer> server_;           // Last, so that it stops first.
};

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(Options options) {
  auto impl = std::make_unique<Impl>(std::move(options));
  RETURN_IF_ERROR(impl->Serve());
  return std::unique_ptr<Monitor>(new Monitor(std::move(impl)));
}

Monitor::Monitor(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Monitor::~Monitor() = default;

void Monitor::BeginJob(const v1::Job& job, SaveReport save) {
  impl_->BeginJob(job, std::move(save));
}
void Monitor::Record(const std::string& id, const v1::JobEvent& event) { impl_->Record(id, event); }
void Monitor::EndJob(const std::string& id, const absl::Status& result) {
  impl_->EndJob(id, result);
}
void Monitor::Announce() const { impl_->Announce(); }
int Monitor::port() const { return impl_->port(); }

}  // namespace cohort
