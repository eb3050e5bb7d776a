#include "learner/leader/reporter.h"

#include <cmath>

#include "runtime/base/strings.h"

namespace cohort {
namespace {

void FillMeasures(v1::Measures& measures, int step, int total_steps, const Metrics& metrics) {
  measures.set_step(step);
  measures.set_total_steps(total_steps);
  for (const auto& [name, value] : metrics) {
    if (std::isfinite(value)) (*measures.mutable_values())[name] = value;
  }
}

}  // namespace

template <typename Fill>
void Reporter::Report(const Fill& fill) const {
  v1::JobEvent event;
  fill(event);
  control_.report(event);
}

absl::Status Reporter::CheckStop() const {
  return control_.stop_requested() ? absl::CancelledError("stopped") : absl::OkStatus();
}

void Reporter::Phase(const std::string& text) const {
  Report([&](v1::JobEvent& event) { event.set_phase(ToValidUtf8(text)); });
}

void Reporter::Warn(const std::string& text) const {
  Report([&](v1::JobEvent& event) { event.set_warning(ToValidUtf8(text)); });
}

void Reporter::Step(int step, int total_steps, const Metrics& metrics) const {
  Report([&](v1::JobEvent& event) {
    FillMeasures(*event.mutable_step(), step, total_steps, metrics);
  });
}

void Reporter::Evaluation(int step, int total_steps, const Metrics& metrics) const {
  Report([&](v1::JobEvent& event) {
    FillMeasures(*event.mutable_evaluation(), step, total_steps, metrics);
  });
}

v1::Example ToExample(int step, const Rollout& rollout, std::span<const double> advantages) {
  constexpr int kMostShown = 16;
  constexpr size_t kMaxTextBytes = 2000;
  v1::Example example;
  example.set_step(step);
  example.set_row(rollout.assignment->prompt().row());
  example.set_prompt(KeepEnds(rollout.assignment->prompt().text(), kMaxTextBytes));
  for (int index = 0; index < std::min(rollout.group.samples_size(), kMostShown); ++index) {
    v1::Example::Completion& completion = *example.add_completions();
    completion.set_text(KeepEnds(rollout.group.samples(index).text(), kMaxTextBytes));
    if (rollout.rewards[index]) completion.set_reward(*rollout.rewards[index]);
    if (!advantages.empty()) completion.set_advantage(advantages[index]);
  }
  return example;
}

void Reporter::Example(int step, const Rollout& rollout, std::span<const double> advantages) const {
  Report([&](v1::JobEvent& event) {
    *event.mutable_example() = ToExample(step, rollout, advantages);
  });
}

void Reporter::WorstHeldOut(v1::Examples examples) const {
  Report([&](v1::JobEvent& event) { *event.mutable_worst_held_out() = std::move(examples); });
}

void Reporter::Checkpoint(int step) const {
  Report([&](v1::JobEvent& event) { event.set_checkpoint(step); });
}

void Reporter::ResumedFrom(int step) const {
  Report([&](v1::JobEvent& event) { event.set_resumed_from(step); });
}

}  // namespace cohort
