#include "model/config/layer_shape.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"

namespace cohort {
namespace {

std::string Within(int layer, const char* part) {
  return absl::StrCat("layers.", layer, ".", part);
}

PartShape AttentionShape(const ModelConfig& config, int index) {
  const LayerConfig& layer = config.layers[index];
  const std::string parent = Within(index, "self_attn.");
  const int queries = config.num_heads * config.HeadDim(index);
  const int keys = layer.kv_layer ? 0 : config.KvHeads(index) * config.HeadDim(index);
  const int gates = config.attention_gate ? queries : 0;
  LinearSite first = {parent, config.hidden_size, {{"q_proj", queries + gates}}, config.qkv_bias};
  if (keys > 0) first.modules.push_back({"k_proj", keys});
  if (keys > 0 && !layer.values_from_keys) first.modules.push_back({"v_proj", keys});
  const double joined = queries + 2 * keys;
  const double rearranged = gates > 0 || config.value_norm ? joined + gates : 0;
  return {.sites = {first, {parent, queries, {{"o_proj", config.hidden_size}}, config.output_bias}},
          .other_weights = joined + 4 * rearranged,
          .kept = joined * (config.qk_norm ? 2 : 1) + queries + 2 * gates +
                  (config.value_norm ? keys : 0),
          .forward = rearranged,
          .backward = 2 * joined + queries + rearranged + 2 * gates +
                      (layer.kv_layer ? 2.0 * config.KvHeads(index) * config.HeadDim(index) : 0),
          .widest = 1.0 * queries,
          .cached = 2.0 * keys,
          .pair_flops = 4.0 * queries};
}

PartShape DeltaNetShape(const ModelConfig& config, int layer) {
  const DeltaNetConfig& delta = config.delta_net;
  const std::string parent = Within(layer, "linear_attn.");
  const int keys = delta.key_heads * delta.key_dim, values = delta.value_heads * delta.value_dim;
  const LinearSite first = {parent,
                            config.hidden_size,
                            {{"in_proj_qkv", delta.channels(), {keys, keys, values}},
                             {"in_proj_z", values},
                             {"in_proj_b", delta.value_heads},
                             {"in_proj_a", delta.value_heads}}};
  const double both = first.outputs() + values;
  return {.sites = {first, {parent, values, {{"out_proj", config.hidden_size}}}},
          .other_weights = 2.0 * (delta.history + 1) * delta.channels(),
          .kept = both,
          .forward = 2.0 * delta.channels(),
          .backward = both,
          .state = 1.0 * values * delta.key_dim + delta.history * delta.channels()};
}

PartShape GatedMlpShape(const std::string& parent, int hidden, int inner, bool bias) {
  return {.sites = {{parent, hidden, {{"gate_proj", inner}, {"up_proj", inner}}, bias},
                    {parent, inner, {{"down_proj", hidden}}, bias}},
          .kept = 3.0 * inner,
          .backward = 3.0 * inner,
          .widest = 1.25 * inner};
}

PartShape MlpShape(const ModelConfig& config, int layer) {
  const int inner = std::max(config.layers[layer].intermediate_size, config.intermediate_size);
  return GatedMlpShape(Within(layer, "mlp."), config.hidden_size, inner, config.mlp_bias);
}

// Adds the router and the experts under `parent` to a part.
PartShape WithExperts(PartShape part, const ModelConfig& config, const std::string& parent) {
  const MixtureConfig& mixture = config.mixture;
  const double hidden = config.hidden_size, inner = mixture.inner, chosen = mixture.chosen;
  constexpr double kIndexes = 18;  // For each choice.
  part.expert = GatedMlpShape(parent, config.hidden_size, mixture.inner, false).sites;
  part.other_weights += hidden * (mixture.experts + 4);
  part.kept += chosen * (2 * inner + kIndexes) + 2 * mixture.experts;
  part.forward += chosen * (2 * hidden + inner + kIndexes) + 2 * mixture.experts + 2 * hidden;
  part.backward += chosen * (2 * hidden + 3 * inner) + 6 * mixture.experts + 3 * hidden;
  part.widest = std::max(part.widest, 1.25 * inner * chosen);
  return part;
}

PartShape MixtureShape(const ModelConfig& config, int layer) {
  PartShape shared;
  if (const int inner = config.mixture.shared_inner; inner > 0) {
    shared = GatedMlpShape(Within(layer, "mlp.shared_expert."), config.hidden_size, inner, false);
    shared.kept += config.hidden_size;
  }
  return WithExperts(shared, config, Within(layer, "mlp.experts."));
}

PartShape MlpAndMixtureShape(const ModelConfig& config, int layer) {
  PartShape mlp = MlpShape(config, layer);
  mlp.kept += 3.0 * config.hidden_size;
  return WithExperts(mlp, config, Within(layer, "experts."));
}

PartShape LayerInputShape(const ModelConfig& config, int layer) {
  const int width = config.layer_input_size;
  const std::string parent = Within(layer, "");
  return {.sites = {{parent, config.hidden_size, {{"per_layer_input_gate", width}}},
                    {parent, width, {{"per_layer_projection", config.hidden_size}}}},
          .other_weights = 1.0 * width * (config.vocab_size + config.hidden_size),
          .kept = 3.0 * width,
          .forward = 4.0 * width + config.hidden_size,
          .backward = 4.0 * width,
          .widest = 1.25 * width};
}

// By PartType.
constexpr PartShape (*kShapes[])(const ModelConfig&, int) = {
    AttentionShape, DeltaNetShape, MlpShape, MixtureShape, MlpAndMixtureShape, LayerInputShape};

void AddCuts(std::vector<LinearSite>& sites, const std::vector<LinearSite>& wholes, Shard shard) {
  const auto sections_of = [](const LinearSite::Module& module) {
    return module.sections.empty() ? std::vector{module.outputs} : module.sections;
  };
  for (size_t site = 0; site < sites.size(); ++site) {
    for (size_t index = 0; index < sites[site].modules.size(); ++index) {
      LinearSite::Module& module = sites[site].modules[index];
      const std::vector<int> own = sections_of(module);
      Cut cut = {.whole_columns = wholes[site].inputs,
                 .columns = shard.PartOf(wholes[site].inputs, sites[site].inputs)};
      for (const int section : sections_of(wholes[site].modules[index])) {
        cut.rows.push_back(shard.PartOf(section, own[cut.rows.size()]));
        cut.rows.back().begin += std::exchange(cut.whole_rows, cut.whole_rows + section);
      }
      module.cut = std::move(cut);
    }
  }
}

}  // namespace

std::vector<PartShape> PartShapes(const ModelConfig& config) {
  std::vector<PartShape> shapes;
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    std::vector types = {config.layers[layer].mixer, config.layers[layer].feed_forward};
    if (config.layer_input_size > 0) types.push_back(PartType::kLayerInput);
    for (const PartType type : types) {
      PartShape& shape = shapes.emplace_back(kShapes[static_cast<int>(type)](config, layer));
      const PartShape whole = kShapes[static_cast<int>(type)](config.Whole(), layer);
      AddCuts(shape.sites, whole.sites, config.shard);
      AddCuts(shape.expert, whole.expert, config.shard);
      shape.type = type;
      shape.layer = layer;
    }
  }
  return shapes;
}

std::vector<LinearSite> LinearSites(const ModelConfig& config) {
  std::vector<LinearSite> sites;
  for (const PartShape& part : PartShapes(config))
    sites.insert(sites.end(), part.sites.begin(), part.sites.end());
  return sites;
}

std::vector<PrefilledSite> PrefilledSites(const std::vector<PartShape>& parts) {
  std::vector<PrefilledSite> sites;
  size_t count = 0;  // A prefill ends after the first product of the last part that has a cache.
  for (const PartShape& part : parts) {
    if (part.cached > 0 || part.state > 0) count = sites.size() + 1;
    for (const LinearSite& site : part.sites)
      sites.push_back({static_cast<int>(sites.size()), site.inputs, site.outputs()});
  }
  sites.resize(count);
  std::ranges::stable_sort(sites, std::greater(), &PrefilledSite::inputs);
  return sites;
}

std::vector<LinearSite> AdaptableSites(const ModelConfig& config) {
  std::vector<LinearSite> sites = LinearSites(config);
  if (!config.vision) return sites;
  std::vector<LinearSite> tower = config.vision->Sites();  // Each shard holds all of it.
  AddCuts(tower, config.vision->Sites(), {});
  std::ranges::move(tower, std::back_inserter(sites));
  return sites;
}

std::string ModuleName(const ModelConfig& config, const LinearSite& site,
                       const LinearSite::Module& module) {
  return (site.group.empty() ? config.module_prefix : "") + site.parent + module.name;
}

}  // namespace cohort
