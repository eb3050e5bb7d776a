#include "job/device/kernel_check.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "job/choice_settings.h"
#include "kernels/self_check.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

kernels::KernelShapes ShapesOf(const ModelConfig& model, int layer, const v1::JobSpec& job,
                               const ProcessKind& process, bool shared) {
  kernels::KernelShapes shapes{.bfloat16 = DtypeOf(job, /*gpu=*/true) == Dtype::kBFloat16,
                               .hidden = model.hidden_size,
                               .inner = std::max(model.intermediate_size, model.mixture.inner),
                               .vocabulary = model.vocab_size,
                               .heads = model.num_heads,
                               .kv_heads = model.KvHeads(layer),
                               .head_dim = model.HeadDim(layer),
                               .group_size = job.num_generations(),
                               .delta_key_dim = model.delta_net.key_dim,
                               .delta_value_dim = model.delta_net.value_dim,
                               .expert_inner = model.mixture.inner,
                               .gelu = model.gelu,
                               .qk_norm = model.qk_norm,
                               .norm_offset = model.norm_offset,
                               .attention_softcap = model.attention_softcap,
                               .logit_softcap = model.logit_softcap,
                               .windowed = std::ranges::any_of(model.layers, &LayerConfig::window),
                               .dropout = shared || job.lora().lora_dropout() > 0,
                               .quantized = model.quantization || job.load_in_4bit(),
                               .several_adapters = shared,
                               .learns = process.learns,
                               .generates = process.generates};
  if (model.vision && !model.vision->is_gemma())
    shapes.tower_head_dim = model.vision->tower().head_dim();
  return shapes;
}

}  // namespace

absl::Status CheckJobKernels(c10::Device gpu, const ModelConfig& model, const v1::JobSpec& job,
                             const ProcessKind& process, bool shared) {
  if (EnvironmentVariable({"COHORT_SKIP_KERNEL_CHECK"}) == "1") return absl::OkStatus();
  std::vector<std::string> failures;
  std::vector<kernels::KernelCheck> checks;
  std::set<std::pair<int, int>> heads;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (!heads.emplace(model.HeadDim(layer), model.KvHeads(layer)).second) continue;
    std::ranges::move(CheckKernels(gpu, ShapesOf(model, layer, job, process, shared)),
                      std::back_inserter(checks));
  }
  const char* other_way = "";
  for (const kernels::KernelCheck& check : checks) {
    if (check.passed()) continue;
    if (check.name.starts_with("packed_attention")) {
      other_way =
          " Packed attention has other fast kernels: set COHORT_TUNING to attention=flash or "
          "attention=own.";
    }
    failures.push_back(
        check.error.empty()
            ? absl::StrFormat("%s differs from its twin by %.2g, where %.2g is allowed", check.name,
                              check.difference, check.tolerance)
            : absl::StrCat(check.name, " did not run: ", check.error));
  }
  if (failures.empty()) return absl::OkStatus();
  return Fault("the kernel check failed on GPU ", static_cast<int>(gpu.index()), " (",
               DescribeGpu(gpu.index()).name, "): ", absl::StrJoin(failures, "; "),
               ". Run `cohort doctor`, or train more slowly with --kernels reference.", other_way);
}

}  // namespace cohort
