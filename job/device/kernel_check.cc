#include "job/device/kernel_check.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/self_check.h"
#include "runtime/base/host.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

kernels::KernelShapes ShapesOf(const ModelConfig& model, const v1::JobSpec& job,
                               const ProcessKind& process) {
  kernels::KernelShapes shapes{.bfloat16 = job.dtype() == "bfloat16",
                               .hidden = model.hidden_size,
                               .inner = model.intermediate_size,
                               .vocabulary = model.vocab_size,
                               .heads = model.num_heads,
                               .kv_heads = model.num_kv_heads,
                               .head_dim = model.head_dim,
                               .group_size = job.num_generations(),
                               .gelu = model.gelu,
                               .qk_norm = model.qk_norm,
                               .norm_offset = model.norm_offset,
                               .attention_softcap = model.attention_softcap,
                               .logit_softcap = model.logit_softcap,
                               .windowed = std::ranges::any_of(model.layers, &LayerConfig::window),
                               .dropout = job.lora().lora_dropout() > 0,
                               .quantized = model.quantization || job.load_in_4bit(),
                               .learns = process.learns,
                               .generates = process.generates};
  if (model.vision) shapes.tower_head_dim = model.vision->head_dim();
  return shapes;
}

}  // namespace

absl::Status CheckJobKernels(c10::Device gpu, const ModelConfig& model, const v1::JobSpec& job,
                             const ProcessKind& process) {
  if (EnvironmentVariable({"COHORT_SKIP_KERNEL_CHECK"}) == "1") return absl::OkStatus();
  std::vector<std::string> failures;
  for (const kernels::KernelCheck& check : CheckKernels(gpu, ShapesOf(model, job, process))) {
    if (check.passed()) continue;
    failures.push_back(
        check.error.empty()
            ? absl::StrFormat("%s differs from its twin by %.2g, where %.2g is allowed", check.name,
                              check.difference, check.tolerance)
            : absl::StrCat(check.name, " did not run: ", check.error));
  }
  if (failures.empty()) return absl::OkStatus();
  return Fault("the kernel check failed on GPU ", static_cast<int>(gpu.index()), " (",
               DescribeGpu(gpu.index()).name, "): ", absl::StrJoin(failures, "; "),
               ". Run `cohort doctor`, or train more slowly with --kernels reference.");
}

}  // namespace cohort
