#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cohort/v1/event.pb.h"
#include "cohort/v1/job.pb.h"
#include "services/monitor/snapshot.h"

namespace prometheus {
class Registry;
}

namespace cohort {

// The Prometheus metrics. Labels come only from fixed lists, the running jobs' specs and slots, the
// processes that are connected now and a capped list of users, so their number stays bounded. Not
// thread-safe.
class PrometheusMetrics {
 public:
  PrometheusMetrics();
  ~PrometheusMetrics();

  // Returns the lowest slot that no running job has.
  int BeginJob(const v1::Job& job);
  void Record(int slot, const v1::JobEvent& event);
  // `outcome` is "succeeded", "failed" or "stopped".
  void EndJob(int slot, const std::string& outcome);

  // In Prometheus's text format.
  std::string Render(const Snapshot& now) const;

 private:
  // The last job that had a slot.
  struct Job {
    std::string id, user;
    bool running = true;
    std::vector<int> pass_at_k;
    std::map<std::string, double> reward_errors;  // Of every reward.
    v1::Measures step, evaluation;
    // In seconds since 1970, or 0.
    double start_time = 0, step_time = 0, checkpoint_time = 0;
  };

  void CountStep(const v1::Measures& measures);
  void AddJobGauges(int slot, const Snapshot& now, prometheus::Registry& gauges) const;

  // Counters and histograms, which last as long as the process. Gauges are made for each scrape.
  std::unique_ptr<prometheus::Registry> totals_;
  std::vector<Job> slots_;
};

}  // namespace cohort
