#include "model/config/layer_shape.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace cohort {
namespace {

PartShape AttentionShape(const ModelConfig& config, const std::string& layer) {
  const std::string parent = layer + "self_attn.";
  const int queries = config.num_heads * config.head_dim;
  const int keys = config.num_kv_heads * config.head_dim;
  const double joined = queries + 2 * keys;
  return {.sites = {{parent,
                     config.hidden_size,
                     {{"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}},
                     config.qkv_bias},
                    {parent, queries, {{"o_proj", config.hidden_size}}, config.output_bias}},
          .other_weights = joined,
          .kept = joined * (config.qk_norm ? 2 : 1) + queries,
          .backward = 2 * joined + queries,
          .widest = 1.0 * queries,
          .cached = 2.0 * keys,
          .pair_flops = 4.0 * queries};
}

PartShape MlpShape(const ModelConfig& config, const std::string& layer) {
  const std::string parent = layer + "mlp.";
  const int inner = config.intermediate_size;
  return {.sites = {{parent,
                     config.hidden_size,
                     {{"gate_proj", inner}, {"up_proj", inner}},
                     config.mlp_bias},
                    {parent, inner, {{"down_proj", config.hidden_size}}, config.mlp_bias}},
          .kept = 3.0 * inner,
          .backward = 3.0 * inner,
          .widest = 1.25 * inner};
}

// By PartType.
constexpr PartShape (*kShapes[])(const ModelConfig&, const std::string&) = {AttentionShape,
                                                                            MlpShape};

}  // namespace

int LinearSite::outputs() const {
  int total = 0;
  for (const Module& module : modules) total += module.outputs;
  return total;
}

PartShape ShapeOf(const ModelConfig& config, int layer, PartType type) {
  return kShapes[static_cast<int>(type)](config, absl::StrCat("layers.", layer, "."));
}

std::vector<PartShape> PartShapes(const ModelConfig& config) {
  std::vector<PartShape> shapes;
  for (int layer = 0; layer < std::ssize(config.layers); ++layer) {
    shapes.push_back(ShapeOf(config, layer, config.layers[layer].mixer));
    shapes.push_back(ShapeOf(config, layer, config.layers[layer].feed_forward));
  }
  return shapes;
}

std::vector<LinearSite> LinearSites(const ModelConfig& config) {
  std::vector<LinearSite> sites;
  for (const PartShape& part : PartShapes(config))
    sites.insert(sites.end(), part.sites.begin(), part.sites.end());
  return sites;
}

std::vector<std::string> ModuleNames(const ModelConfig& config) {
  std::vector<std::string> names;
  for (const LinearSite& site : LinearSites(config)) {
    for (const LinearSite::Module& module : site.modules) {
      if (std::ranges::count(names, module.name) == 0) names.push_back(module.name);
    }
  }
  return names;
}

}  // namespace cohort
