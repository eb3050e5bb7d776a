#include "model/config/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cohort {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Gathers the settings into one object, as transformers 5 spells it.
Fields RopeSettings(const Fields& text, bool sliding) {
  Json settings = {{"rope_theta", text.Get(sliding ? "rope_local_base_freq" : "rope_theta", 1e4)}};
  if (text.Has("rope_parameters")) {
    const Fields parameters(text.Get<Json>("rope_parameters"));
    const char* const layer_type = sliding ? "sliding_attention" : "full_attention";
    settings.update(Fields(parameters.Get<Json>(layer_type, parameters.json())).json());
  }
  if (text.Has("rope_scaling") && !sliding) {
    Json scaling = Fields(text.Get<Json>("rope_scaling")).json();
    if (scaling.contains("type") && !scaling.contains("rope_type")) settings.erase("rope_type");
    settings.update(scaling);
  }
  return Fields(std::move(settings));
}

void ScaleLlama3(const Fields& settings, RopeConfig& rope) {
  const auto factor = settings.Get<double>("factor");
  const auto low = settings.Get<double>("low_freq_factor");
  const auto high = settings.Get<double>("high_freq_factor");
  const int context = settings.Size("original_max_position_embeddings");
  for (float& frequency : rope.frequencies) {
    const double turns = context * frequency / kTurn;
    const double kept = std::clamp((turns - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

void ScaleYarn(const Fields& settings, RopeConfig& rope, ModelConfig& config) {
  const auto factor = settings.Get<double>("factor");
  const double context = settings.Get("original_max_position_embeddings", config.max_positions);
  const double log_theta = std::log(settings.Get<double>("rope_theta"));
  const double rotated = 2.0 * static_cast<double>(rope.frequencies.size());
  // The index of the frequency that makes this many turns over the original context.
  const auto index_of = [&](double turns) {
    return rotated * std::log(context / (turns * kTurn)) / (2 * log_theta);
  };
  double first = index_of(settings.Get("beta_fast", 32.0));
  double last = index_of(settings.Get("beta_slow", 1.0));
  if (settings.Get("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, rotated - 1);
  for (int i = 0; i < std::ssize(rope.frequencies); ++i) {
    const double scaled = std::clamp((i - first) / std::max(last - first, 1e-3), 0.0, 1.0);
    rope.frequencies[i] = static_cast<float>(rope.frequencies[i] * (1 - scaled + scaled / factor));
  }
  if (settings.Has("mscale")) throw ConfigError("YaRN with mscale is not supported");
  rope.amplitude = static_cast<float>(
      settings.Get("attention_factor", factor > 1 ? 1 + 0.1 * std::log(factor) : 1.0));
  config.max_positions =
      std::max(config.max_positions, static_cast<int>(std::clamp(context * factor, 0.0, 1e9)));
}

void SpreadOverAxes(const std::vector<int>& sections, bool interleaved, RopeConfig& rope) {
  if (sections.size() != 3) throw ConfigError("mrope_section needs three entries");
  for (int i = 0; i < std::ssize(rope.axes); ++i) {
    rope.axes[i] = interleaved ? (i / 3 < sections[i % 3] ? i % 3 : 0)
                               : (i >= sections[0]) + (i >= int64_t{sections[0]} + sections[1]);
  }
}

}  // namespace

RopeConfig ParseRope(const Fields& text, bool sliding, int head_dim, ModelConfig& config) {
  const Fields settings = RopeSettings(text, sliding);
  const auto type = settings.Get("rope_type", settings.Get<std::string>("type", "default"));
  const double part = settings.Get("partial_rotary_factor", text.Get("partial_rotary_factor", 1.0));
  const bool proportional = type == "proportional";
  const bool may_be_partial = proportional || config.attention_gate;
  if (part > 1 || part * head_dim < 2 || (part != 1 && !may_be_partial))
    throw ConfigError("a partial_rotary_factor of ", part, " is not supported");
  const int turning = static_cast<int>(part * head_dim) / 2;
  // "proportional" pairs values as if all turned, and stops the slow ones.
  const int count = proportional ? head_dim / 2 : turning;
  RopeConfig rope{.frequencies = std::vector<float>(count), .axes = std::vector<int64_t>(count)};
  const auto theta = settings.Get<float>("rope_theta");
  // In float32, as transformers has it: a far position magnifies a frequency's last bit.
  for (int i = 0; i < turning; ++i)
    rope.frequencies[i] = 1 / std::pow(theta, static_cast<float>(i) / count);

  if (type == "linear" || (proportional && settings.Has("factor"))) {
    for (float& frequency : rope.frequencies) frequency /= settings.Get<float>("factor");
  } else if (type == "llama3") {
    ScaleLlama3(settings, rope);
  } else if (type == "yarn") {
    ScaleYarn(settings, rope, config);
  } else if (type != "default" && type != "mrope" && !proportional) {
    throw ConfigError("the rotary scaling '", type,
                      "' is not supported. These are: linear, llama3, proportional, yarn");
  }

  if (text.Has("cohort_mrope")) {
    SpreadOverAxes(settings.Get("mrope_section", text.Get<std::vector<int>>("mrope_section")),
                   text.Get<std::string>("cohort_mrope") == "interleaved", rope);
  }
  return rope;
}

}  // namespace cohort
