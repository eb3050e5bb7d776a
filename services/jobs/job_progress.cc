#include "services/jobs/job_progress.h"

#include <google/protobuf/util/time_util.h>

#include <cmath>

#include "absl/time/clock.h"
#include "runtime/base/strings.h"
#include "services/jobs/job_state.h"
#include "services/monitor/measure.h"

namespace cohort {
namespace {

constexpr size_t kMaxErrorBytes = 16 << 10;
constexpr int kMostPoints = 32;

void Extend(v1::Curve& curve, const v1::Measures& measures) {
  std::optional<double> value = FindMeasure(measures, "reward");
  if (!value) value = FindMeasure(measures, "loss");
  if (!value || !std::isfinite(*value)) return;
  auto& points = *curve.mutable_points();
  if (points.empty()) curve.set_run(1);
  if (points.size() == kMostPoints && curve.filled() == curve.run()) {
    for (int i = 0; i < kMostPoints / 2; ++i) {
      points[i].set_value((points[2 * i].value() + points[2 * i + 1].value()) / 2);
      points[i].set_step(points[2 * i + 1].step());
    }
    points.DeleteSubrange(kMostPoints / 2, kMostPoints / 2);
    curve.set_run(2 * curve.run());
    curve.set_filled(curve.run());
  }
  if (points.empty() || curve.filled() == curve.run()) {
    points.Add();
    curve.set_filled(0);
  }
  v1::Point& last = *points.rbegin();
  curve.set_filled(curve.filled() + 1);
  last.set_step(measures.step());
  last.set_value(last.value() + (*value - last.value()) / curve.filled());
}

void CutBack(v1::Curve& curve, int step) {
  while (curve.points_size() > 0 && curve.points().rbegin()->step() > step) {
    curve.mutable_points()->RemoveLast();
    curve.set_filled(curve.run());
  }
}

void NoteBest(v1::Job& job, int step, std::optional<double> value, bool is_loss) {
  if (!value || !std::isfinite(*value)) return;
  const bool first = !(is_loss ? job.has_best_held_out_loss() : job.has_best_held_out_reward());
  v1::Point& best =
      *(is_loss ? job.mutable_best_held_out_loss() : job.mutable_best_held_out_reward());
  if (!first && (is_loss ? *value >= best.value() : *value <= best.value())) return;
  best.set_step(step);
  best.set_value(*value);
}

}  // namespace

// TimeUtil::GetCurrentTime counts only whole seconds.
google::protobuf::Timestamp TimestampNow() {
  return google::protobuf::util::TimeUtil::NanosecondsToTimestamp(absl::GetCurrentTimeNanos());
}

void SetState(v1::Job& job, v1::Job::State state) {
  job.set_state(state);
  if (IsFinished(state)) *job.mutable_end_time() = TimestampNow();
}

void Fail(v1::Job& job, const absl::Status& error) {
  SetState(job, v1::Job::FAILED);
  job.set_error(ToValidUtf8(error.message().substr(0, kMaxErrorBytes)));
  job.set_error_code(error.raw_code());
}

void Apply(const v1::JobEvent& event, StoredJob& stored) {
  v1::Job& job = stored.job;
  if (event.has_checkpoint()) stored.crashes = 0;
  if (event.has_resumed_from() && event.resumed_from() != job.step()) {
    job.set_step(event.resumed_from());
    job.clear_reward();
    job.clear_loss();
  }
  if (event.has_evaluation()) {
    const v1::Measures& held_out = event.evaluation();
    // A job that goes back to a checkpoint, or to its start, repeats steps.
    CutBack(*job.mutable_held_out_curve(), held_out.step() - 1);
    Extend(*job.mutable_held_out_curve(), held_out);
    NoteBest(job, held_out.step(), FindMeasure(held_out, "reward"), /*is_loss=*/false);
    NoteBest(job, held_out.step(), FindMeasure(held_out, "loss"), /*is_loss=*/true);
  }
  if (!event.has_step()) return;
  job.set_step(event.step().step());
  job.set_total_steps(event.step().total_steps());
  job.clear_reward();
  job.clear_loss();
  if (const auto reward = FindMeasure(event.step(), "reward")) job.set_reward(*reward);
  if (const auto loss = FindMeasure(event.step(), "loss")) job.set_loss(*loss);
  CutBack(*job.mutable_training_curve(), job.step() - 1);
  Extend(*job.mutable_training_curve(), event.step());
}

}  // namespace cohort
