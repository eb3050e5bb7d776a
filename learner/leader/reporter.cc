#include "learner/leader/reporter.h"

#include <cmath>

#include "absl/strings/str_join.h"
#include "runtime/base/json.h"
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

// A message with its reasoning and its calls, in a form for people.
std::string TextOf(const Json& message) {
  const auto plain = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : DumpJson(value);
  };
  std::vector<std::string> lines;
  if (message.contains("reasoning_content"))
    lines.push_back("(" + plain(message["reasoning_content"]) + ")");
  for (const Json& part : message.value("content", Json())) {
    const std::string text =
        part.is_object() ? plain(part.value("text", Json("[image]"))) : plain(part);
    if (!text.empty()) lines.push_back(text);
  }
  for (const Json& call : message.value("tool_calls", Json())) {
    const Json function = call.is_object() ? call.value("function", call) : Json();
    if (function.is_object())
      lines.push_back(plain(function.value("name", Json())) + "(" +
                      plain(function.value("arguments", Json())) + ")");
  }
  return absl::StrJoin(lines, "\n");
}

// Of a long episode, the first and the last messages.
void AddTurns(const v1::Episode& episode, v1::Example::Completion& completion) {
  constexpr int64_t kShownAtEachEnd = 12;
  constexpr size_t kMaxTurnBytes = 600;
  completion.set_ended(EndName(episode.end()));
  const Json messages = ParseJson(episode.messages_json()).value_or(Json::array());
  const int64_t count = messages.is_array() ? std::ssize(messages) : 0;
  for (int64_t index = 0; index < count; ++index) {
    v1::Example::Turn& turn = *completion.add_turns();
    if (index == kShownAtEachEnd && count > 2 * kShownAtEachEnd + 1) {
      turn.set_text(absl::StrCat("… ", count - 2 * kShownAtEachEnd, " more messages"));
      index = count - kShownAtEachEnd - 1;
    } else if (const Json& message = messages[index];
               message.contains("role") && message["role"].is_string()) {
      turn.set_role(KeepEnds(message["role"].get<std::string>(), 20));
      turn.set_text(KeepEnds(TextOf(message), kMaxTurnBytes));
    }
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
    if (const v1::Sample& sample = rollout.group.samples(index); sample.has_episode())
      AddTurns(sample.episode(), completion);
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
