#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "model/config/lora_config.h"

namespace cohort {

// Starts of modules' names in earlier releases of transformers, each with the present one.
using ModuleSpellings = std::vector<std::pair<std::string, std::string>>;
ModuleSpellings EarlierSpellings(const ModelConfig& model);

// Where each LoRA matrix lies in one flat float32 buffer. The weights, their gradient and the
// optimizer's moments all have this layout, and travel between processes in it. It is whole in
// every shard, whose gradients of it add up.
class AdapterLayout {
 public:
  struct Module {
    std::string name;  // PEFT's, as in "model.layers.0.self_attn.q_proj".
    uint64_t id = 0;   // Tells the layer and the module, whatever else is targeted.
    int inputs = 0;
    int outputs = 0;
    Cut cut;               // What this shard holds of the module's matrix.
    int first_output = 0;  // Its first column in this shard's site.
    int64_t a_offset = 0;
    int64_t b_offset = 0;
  };

  AdapterLayout(const ModelConfig& model, const LoraConfig& lora);

  const LoraConfig& config() const { return config_; }
  const ModuleSpellings& spellings() const { return spellings_; }
  int64_t size() const { return size_; }
  std::span<const Module> modules() const { return modules_; }
  // The targeted modules of one site.
  std::span<const Module> modules(int site) const;

  // Views into a flat buffer: [rank, inputs] and [outputs, rank].
  at::Tensor A(const at::Tensor& flat, const Module& module) const;
  at::Tensor B(const at::Tensor& flat, const Module& module) const;
  // The A of all of a site's modules, one below the other.
  at::Tensor StackedA(const at::Tensor& flat, std::span<const Module> modules) const;

  // The columns of that for this shard's inputs.
  at::Tensor OwnA(const at::Tensor& flat, std::span<const Module> modules) const;
  // Calls `visit` for each run of B's rows that this shard has, with its first column in the site.
  void ForOwnB(const at::Tensor& flat, const Module& module,
               absl::FunctionRef<void(const at::Tensor&, int64_t)> visit) const;

  // A fresh adapter on the CPU, drawn as PEFT draws it. B is zero, so it equals the base model.
  at::Tensor Initial(uint64_t seed) const;

 private:
  LoraConfig config_;
  ModuleSpellings spellings_;
  std::vector<Module> modules_;
  std::vector<size_t> starts_;  // Into modules_, by site.
  int64_t size_ = 0;
};

// Tells two flat buffers apart, on any device. Waits for the device.
uint64_t AdapterChecksum(const at::Tensor& flat);

}  // namespace cohort
