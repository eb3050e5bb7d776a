#include "services/monitor/history.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "absl/strings/match.h"
#include "runtime/base/json.h"
#include "runtime/base/strings.h"

namespace cohort {
namespace {

constexpr size_t kMaxTextBytes = 4000;
constexpr int kMaxCompletions = 16;

// Keeps both ends, since a prompt's question and a completion's answer come last.
std::string Shortened(const std::string& text) { return KeepEnds(text, kMaxTextBytes); }

void AddValue(std::map<std::string, Series>& all, const std::string& name, int step, double value) {
  // A reward can make up new names of its own at every step, so those get only half the room.
  const size_t room = History::kMaxSeries / (absl::StrContains(name, "/metrics/") ? 2 : 1);
  if (all.size() < room || all.contains(name)) all[name].Add(step, value);
}

void LoadLines(const std::filesystem::path& path, int last_step,
               std::map<std::string, Series>& all) {
  std::ifstream file(path);
  for (std::string text; std::getline(file, text);) {
    const absl::StatusOr<Json> line = ParseJson(text);
    if (!line.ok() || !line->contains("step") || !line->at("step").is_number_integer()) continue;
    const int step = line->at("step");
    if (step > last_step) continue;
    for (const auto& [name, value] : line->items()) {
      if (name != "step" && value.is_number()) AddValue(all, name, step, value);
    }
  }
}

Json SeriesToJson(const std::map<std::string, Series>& all) {
  Json result = Json::object();
  for (const auto& [name, series] : all) result[name] = series.ToJson();
  return result;
}

Json ExampleToJson(const v1::Example& example) {
  Json completions = Json::array();
  for (const v1::Example::Completion& completion : example.completions()) {
    Json turns = Json::array();
    for (const v1::Example::Turn& turn : completion.turns())
      turns.push_back({{"role", turn.role()}, {"text", turn.text()}});
    completions.push_back({{"text", completion.text()},
                           {"turns", std::move(turns)},
                           {"ended", completion.ended()},
                           {"reward", completion.has_reward() ? Json(completion.reward()) : Json()},
                           {"advantage", completion.advantage()}});
  }
  return {{"step", example.step()},
          {"row", example.row()},
          {"prompt", example.prompt()},
          {"completions", std::move(completions)}};
}

}  // namespace

void Series::Add(int step, double value) {
  if (!std::isfinite(value) || step <= last_step_) return;
  last_step_ = step;
  last_value_ = value;
  if (points_.size() == kMaxPoints && points_.back().count == run_length_) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) {
      const Point a = points_[2 * i], b = points_[2 * i + 1];
      points_[i] = {a.steps + b.steps, a.values + b.values, a.count + b.count};
    }
    points_.resize(kMaxPoints / 2);
    run_length_ *= 2;
  }
  if (points_.empty() || points_.back().count == run_length_) points_.emplace_back();
  points_.back().steps += step;
  points_.back().values += value;
  ++points_.back().count;
}

Json Series::ToJson() const {
  Json steps = Json::array(), values = Json::array();
  double sum = 0;
  for (const Point& point : points_) {
    steps.push_back(point.steps / point.count);
    values.push_back(point.values / point.count);
    sum += point.values;
  }
  return {{"steps", std::move(steps)},
          {"values", std::move(values)},
          {"last", points_.empty() ? Json() : Json(last_value_)},
          {"sum", sum}};
}

void History::Record(const v1::JobEvent& event) {
  if (event.has_step() || event.has_evaluation()) {
    const v1::Measures& measures = event.has_step() ? event.step() : event.evaluation();
    step_ = std::max(step_, measures.step());
    if (measures.total_steps() > 0) total_steps_ = measures.total_steps();
    for (const auto& [name, value] : measures.values()) {
      AddValue(event.has_step() ? steps_ : evaluations_, name, measures.step(), value);
    }
  } else if (event.has_example()) {
    AddExample(event.example());
  } else if (event.has_worst_held_out()) {
    worst_held_out_ = event.worst_held_out();
  } else if (event.has_warning()) {
    warnings_.push_back(Shortened(event.warning()));
    if (warnings_.size() > kMaxWarnings) warnings_.pop_front();
  }
}

void History::AddExample(const v1::Example& given) {
  v1::Example example;
  example.set_step(given.step());
  example.set_row(given.row());
  example.set_prompt(Shortened(given.prompt()));
  for (int i = 0; i < std::min(given.completions_size(), kMaxCompletions); ++i) {
    (*example.add_completions() = given.completions(i))
        .set_text(Shortened(given.completions(i).text()));
  }
  if (examples_seen_++ % example_stride_ != 0) {
    newest_example_ = std::move(example);
    return;
  }
  newest_example_.reset();
  examples_.push_back(std::move(example));
  if (examples_.size() > kMaxExamples) {
    for (size_t i = 1; i <= kMaxExamples / 2; ++i) examples_[i] = std::move(examples_[2 * i]);
    examples_.resize(kMaxExamples / 2 + 1);
    example_stride_ *= 2;
  }
}

void History::Load(const std::filesystem::path& output_dir, int last_step) {
  steps_.clear();
  evaluations_.clear();
  step_ = last_step;
  LoadLines(output_dir / "metrics.jsonl", last_step, steps_);
  LoadLines(output_dir / "eval.jsonl", last_step, evaluations_);
  std::erase_if(examples_, [&](const v1::Example& example) { return example.step() > last_step; });
  newest_example_.reset();
}

Json History::ToJson() const {
  Json examples = Json::array();
  for (const v1::Example& example : examples_) examples.push_back(ExampleToJson(example));
  if (newest_example_) examples.push_back(ExampleToJson(*newest_example_));
  Json worst = Json::array();
  for (const v1::Example& example : worst_held_out_.examples())
    worst.push_back(ExampleToJson(example));
  return {{"step", step_},
          {"total_steps", total_steps_},
          {"steps", SeriesToJson(steps_)},
          {"evaluations", SeriesToJson(evaluations_)},
          {"examples", std::move(examples)},
          {"worst_held_out", std::move(worst)},
          {"warnings", warnings_}};
}

}  // namespace cohort
