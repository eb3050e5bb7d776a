#include "job/placement/small_ops.h"

#include "model/config/layer_shape.h"

namespace cohort {
namespace {

// Each is in a decode step, in a forward pass and in a backward pass.
struct ByPass {
  double decode, forward, backward;
};

void Add(ByPass values, ByPass launches, SmallOps& ops) {
  ops.decode += values.decode;
  ops.forward += values.forward;
  ops.backward += values.backward;
  ops.decode_launches += launches.decode;
  ops.forward_launches += launches.forward;
  ops.backward_launches += launches.backward;
}

void AddNorm(double values, SmallOps& ops) { Add({values, values, values}, {1, 1, 1}, ops); }

void AddSites(const PartShape& part, const LoraConfig& lora, bool is_gated, SmallOps& ops) {
  constexpr double kParts = 0.2;  // Of the sums over a gradient, for each of its values.
  for (const LinearSite& site : part.sites) {
    const bool is_first = &site == &part.sites.front();
    const double inputs = site.inputs, outputs = site.outputs();
    ops.products += inputs + outputs;
    Add({}, {1, 1, 1}, ops);
    if (lora.Ranks(site) == 0) continue;
    // An activation's kernel does the adapter's work on what it writes.
    const double forward = is_gated && !is_first ? 0 : inputs;
    const double backward = inputs + outputs * (kParts + (is_gated && is_first ? 0 : 1));
    Add({inputs, forward, backward}, {1, 1, 3}, ops);
  }
  if (!is_gated || part.sites.empty()) return;
  const double inner = part.sites.back().inputs;
  Add({3 * inner, 3 * inner, 5 * inner}, {1, 0, 0}, ops);
}

void AddAttention(const ModelConfig& model, const PartShape& part, SmallOps& ops) {
  // The rotation, and the copies of a prompt's keys or the second pass over it.
  const double joined = part.sites.front().outputs();
  Add({2 * joined, 2 * joined + 3 * part.cached, 3 * joined + 5 * part.cached}, {1, 5, 7}, ops);
  // Plain ATen rearranges these.
  if (model.attention_gate || model.value_norm)
    Add({4 * joined, 4 * joined, 7 * joined}, {4, 4, 6}, ops);
}

void AddDeltaNet(const PartShape& part, SmallOps& ops) {
  const double values = part.sites.back().inputs;
  Add({8 * values, 12 * values, 40 * values}, {2, 15, 30}, ops);
}

void AddExperts(const ModelConfig& model, SmallOps& ops) {
  const double hidden = model.hidden_size, chosen = model.mixture.chosen;
  const double inner = chosen * model.mixture.inner, forward = (chosen + 1) * hidden + 3 * inner;
  ops.products += 2 * chosen * hidden + 3 * inner;
  Add({forward, forward, (chosen + 5) * hidden + 8 * inner}, {7, 9, 9}, ops);
}

}  // namespace

SmallOps CountSmallOps(const ModelConfig& model, const LoraConfig& lora) {
  // The embedding, the rotation's angles, the last norm, the output layer and the draw.
  SmallOps ops = {.decode_launches = 7};
  for (const PartShape& part : PartShapes(model)) {
    AddNorm(4 * model.hidden_size, ops);
    if (model.output_norms) AddNorm(2.5 * model.hidden_size, ops);
    const bool is_mixer = part.type == model.layers[part.layer].mixer;
    AddSites(part, lora, /*is_gated=*/!is_mixer, ops);
    if (part.pair_flops > 0) AddAttention(model, part, ops);
    if (part.state > 0) AddDeltaNet(part, ops);
    if (!part.expert.empty()) AddExperts(model, ops);
  }
  return ops;
}

}  // namespace cohort
