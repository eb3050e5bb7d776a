#include "job/device/kernel_check.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "job/choice_settings.h"
#include "job/device/winners.h"
#include "job/lora_options.h"
#include "kernels/fp8.h"
#include "runtime/base/host.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"
#include "runtime/device/device.h"

namespace cohort {
namespace {

kernels::KernelShapes ShapesOf(const ModelConfig& model, int layer, const v1::JobSpec& job,
                               const ProcessKind& process, bool shared) {
  kernels::KernelShapes shapes{
      .bfloat16 = DtypeOf(job, /*has_bfloat16=*/true) == Dtype::kBFloat16,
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
      .fp8_cache =
          (shared || HasFp8Cache(job)) && model.HeadDim(layer) % kernels::kFp8HeadMultiple == 0,
      .rank = std::clamp(job.lora().r(), 2, kernels::kMostFusedRank) / 2 * 2,
      .learns = process.learns,
      .generates = process.generates};
  if (model.vision) {
    shapes.tower_head_dim = model.vision->tower().head_dim();
    shapes.tower_rotates = !model.vision->is_gemma();
    shapes.tower_learns = process.learns && (shared || ToLoraConfig(job.lora()).TargetsTower());
  }
  return shapes;
}

// Empty if all of the provider's kernels pass.
std::string FailuresOf(kernels::Provider provider, c10::Device gpu,
                       std::span<const kernels::KernelShapes> all) {
  std::vector<std::string> failures;
  for (const kernels::KernelShapes& shapes : all) {
    for (const kernels::KernelCheck& check : CheckKernels(gpu, shapes, provider)) {
      if (check.passed()) continue;
      failures.push_back(
          check.error.empty()
              ? absl::StrFormat("%s differs from its twin by %.2g, where %.2g is allowed",
                                check.name, check.difference, check.tolerance)
              : absl::StrCat(check.name, " did not run: ", check.error));
    }
  }
  return absl::StrJoin(failures, "; ");
}

bool StillWorks(c10::Device gpu) {
  return Catching([&] { return Synchronize(gpu), absl::OkStatus(); }).ok();
}

}  // namespace

std::vector<kernels::KernelShapes> KernelShapesOf(const ModelConfig& model, const v1::JobSpec& job,
                                                  const ProcessKind& process, bool shared) {
  std::vector<kernels::KernelShapes> shapes;
  std::set<std::pair<int, int>> heads;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (heads.emplace(model.HeadDim(layer), model.KvHeads(layer)).second)
      shapes.push_back(ShapesOf(model, layer, job, process, shared));
  }
  return shapes;
}

absl::StatusOr<kernels::Choices> CheckJobKernels(c10::Device gpu,
                                                 std::span<const kernels::KernelShapes> shapes) {
  kernels::Choices choices;
  if (EnvironmentVariable({"COHORT_SKIP_KERNEL_CHECK"}) == "1") return choices;
  const std::string card = DescribeGpu(gpu.index()).name;
  const std::string place = absl::StrCat("GPU ", static_cast<int>(gpu.index()), " (", card, ")");
  if (const std::string failures = FailuresOf(kernels::Provider::kOwn, gpu, shapes);
      !failures.empty()) {
    return Fault("the kernel check failed on ", place, ": ", failures,
                 ". Run `cohort doctor`, or train more slowly with --kernels reference.");
  }
  for (const kernels::Provider library : kernels::kLibraries) {
    const std::string question = absl::StrCat(card, ": the fault of ", NameOf(library));
    std::string failures;
    if (const std::optional<std::string> fault = RecallOfCard(question)) {
      failures = absl::StrCat("it once faulted (", *fault, "). To try it again, remove ",
                              CardMemoryFolder());
    } else if (failures = FailuresOf(library, gpu, shapes); !failures.empty() && !StillWorks(gpu)) {
      // No process outlives an illegal address.
      RememberOfCard(question, failures.substr(0, failures.find(';')));
      return DeviceFault(absl::StrCat(NameOf(library), " faulted on ", place, ": ", failures,
                                      ". Run the job again, and another kernel takes its place."));
    }
    if (failures.empty()) continue;
    LogWarning(NameOf(library), " is left out on ", place, ": ", failures);
    choices.LeaveOut(library);
  }
  return choices;
}

}  // namespace cohort
