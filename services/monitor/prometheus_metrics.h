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

// The Prometheus metrics. Labels come only from fixed lists, the current job's spec and the
// processes that are connected now, so their number stays bounded. Not thread-safe.
class PrometheusMetrics {
 public:
  PrometheusMetrics();
  ~PrometheusMetrics();

  void BeginJob(const v1::JobSpec& spec);
  void Record(const v1::JobEvent& event);
  // `outcome` is "succeeded", "failed" or "stopped".
  void EndJob(const std::string& outcome);

  // In Prometheus's text format.
  std::string Render(const Snapshot& now) const;

 private:
  void CountStep(const v1::Measures& measures);
  void AddJobGauges(prometheus::Registry& gauges) const;

  // Counters and histograms, which last as long as the process. Gauges are made for each scrape.
  std::unique_ptr<prometheus::Registry> totals_;

  bool running_ = false;
  std::vector<std::string> rewards_;
  std::vector<int> pass_at_k_;
  std::map<std::string, double> reward_errors_;
  v1::Measures step_, evaluation_;
  // In seconds since 1970, or 0.
  double start_time_ = 0, step_time_ = 0, checkpoint_time_ = 0;
};

}  // namespace cohort
