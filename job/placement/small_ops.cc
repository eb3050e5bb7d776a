#include "job/placement/small_ops.h"

#include "model/config/layer_shape.h"

namespace cohort {
namespace {

void AddNorm(double values, SmallOps& ops) {
  ops.decode += values;
  ops.forward += values;
  ops.backward += values;
  ++ops.decode_launches;
  ++ops.forward_launches;
  ++ops.backward_launches;
}

void AddSites(const PartShape& part, const LoraConfig& lora, bool is_gated, SmallOps& ops) {
  constexpr double kParts = 0.2;  // Of the sums over a gradient, for each of its values.
  for (const LinearSite& site : part.sites) {
    const bool is_adapted = lora.Ranks(site) > 0, is_first = &site == &part.sites.front();
    ops.products += site.inputs + site.outputs();
    ops.decode_launches += 1 + is_adapted;
    ops.forward_launches += 1 + is_adapted;
    ops.backward_launches += is_adapted ? 4 : 1;
    if (!is_adapted) continue;
    ops.decode += site.inputs;
    // An activation's kernel does the adapter's work on what it writes.
    ops.forward += is_gated && !is_first ? 0 : site.inputs;
    ops.backward += site.inputs + site.outputs() * (kParts + (is_gated && is_first ? 0 : 1));
  }
  if (!is_gated || part.sites.empty()) return;
  ops.decode += 3 * part.sites.back().inputs;
  ops.forward += 3 * part.sites.back().inputs;
  ops.backward += 5 * part.sites.back().inputs;
  ++ops.decode_launches;
}

void AddAttention(const ModelConfig& model, const PartShape& part, SmallOps& ops) {
  // The rotation, and the copies of a prompt's keys or the second pass over it.
  const double joined = part.sites.front().outputs();
  ops.decode += 2 * joined;
  ops.forward += 2 * joined + 3 * part.cached;
  ops.backward += 3 * joined + 5 * part.cached;
  ++ops.decode_launches;
  ops.forward_launches += 5;
  ops.backward_launches += 7;
  if (!model.attention_gate && !model.value_norm) return;
  ops.decode += 4 * joined;  // Plain ATen rearranges these.
  ops.forward += 4 * joined;
  ops.backward += 7 * joined;
  ops.decode_launches += 4;
  ops.forward_launches += 4;
  ops.backward_launches += 6;
}

void AddDeltaNet(const PartShape& part, SmallOps& ops) {
  const double values = part.sites.back().inputs;
  ops.decode += 8 * values;
  ops.forward += 12 * values;
  ops.backward += 40 * values;
  ops.decode_launches += 2;
  ops.forward_launches += 15;
  ops.backward_launches += 30;
}

void AddExperts(const ModelConfig& model, SmallOps& ops) {
  const double hidden = model.hidden_size, chosen = model.mixture.chosen;
  const double inner = chosen * model.mixture.inner;
  ops.products += 2 * chosen * hidden + 3 * inner;
  ops.decode += (chosen + 1) * hidden + 3 * inner;
  ops.forward += (chosen + 1) * hidden + 3 * inner;
  ops.backward += (chosen + 5) * hidden + 8 * inner;
  ops.decode_launches += 7;
  ops.forward_launches += 9;
  ops.backward_launches += 9;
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
