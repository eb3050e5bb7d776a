#include "cli/export/weights.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "kernels/matrix.h"
#include "model/lora/base_weights.h"
#include "model/lora/peft.h"
#include "model/weights/quantized.h"
#include "runtime/base/json.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

struct Adapter {
  AdapterLayout layout;
  at::Tensor flat;
};

absl::StatusOr<Adapter> ReadAdapter(const fs::path& folder, const ModelConfig& model) {
  ASSIGN_OR_RETURN(const LoraConfig config, InspectPeftAdapter(folder, model));
  const AdapterLayout layout(model, config);
  ASSIGN_OR_RETURN(const at::Tensor flat, ReadPeftAdapter(folder, layout));
  return Adapter{layout, flat};
}

double SquaredNorm(const at::Tensor& tensor) { return tensor.square().sum().item<double>(); }

class Merger {
 public:
  Merger(const Adapter& adapter, const ModelConfig& model, const std::string& dtype,
         WeightSource base)
      : adapter_(adapter), model_(model), base_(std::move(base)) {
    for (const LinearSite& site : LinearSites(model)) {
      for (const LinearSite::Module& module : site.modules)
        linear_.insert(ModuleName(model, site, module) + ".weight");
    }
    if (dtype != "auto") dtype_ = dtype == "float32" ? at::kFloat : at::kBFloat16;
    for (const AdapterLayout::Module& module : adapter.layout.modules()) {
      pending_[module.name + ".weight"] = &module;
    }
  }

  bool Adapts(const std::string& name) const { return pending_.contains(InPeft(name)); }
  double error() const {
    return squared_update_ > 0 ? std::sqrt(squared_error_ / squared_update_) : 0;
  }

  absl::StatusOr<at::Tensor> Read(const std::string& name) {
    const auto adapted = pending_.extract(InPeft(name));
    ASSIGN_OR_RETURN(const at::Tensor stored, BaseValues(name));
    if (adapted.empty()) return stored.to(dtype_.value_or(stored.scalar_type()));
    const AdapterLayout::Module& module = *adapted.mapped();
    const AdapterLayout& layout = adapter_.layout;
    if (stored.sizes().vec() != std::vector<int64_t>{module.outputs, module.inputs})
      return InputError("the tensor ", name, " does not have the shape that the config implies");
    const at::Tensor update = layout.B(adapter_.flat, module)
                                  .mm(layout.A(adapter_.flat, module))
                                  .mul_(layout.config().Scale());
    const at::Tensor exact = update.add(stored);
    at::Tensor rounded = exact.to(dtype_.value_or(stored.scalar_type()));
    squared_update_ += SquaredNorm(update);
    squared_error_ += SquaredNorm(exact.sub(rounded));
    return rounded;
  }

  absl::Status Finish(const fs::path& base) const {
    if (!pending_.empty()) {
      return InputError(base.string(), " lacks the tensor ", pending_.begin()->first);
    }
    if (error() > kMostRoundingError) {
      LogWarning("rounding the merged weights changes the adapter's update by ",
                 std::llround(100 * error()),
                 "%. To keep it whole, serve the adapter unmerged, or give --dtype float32.");
    }
    return absl::OkStatus();
  }

 private:
  // As training saw them.
  absl::StatusOr<at::Tensor> BaseValues(const std::string& name) {
    if (IsQuantized(base_, name)) {
      ASSIGN_OR_RETURN(const kernels::QuantizedMatrix matrix, ReadQuantized(base_, name));
      return kernels::ValuesOf(matrix, at::kFloat);
    }
    ASSIGN_OR_RETURN(at::Tensor stored, base_.GetStored(name));
    const bool on_load = model_.quantization && model_.quantization->on_load;
    if (!on_load || stored.dim() < 2) return stored;
    if (!linear_.contains(InPeft(name)) && !absl::StrContains(name, ".experts.")) return stored;
    return kernels::ValuesOf(QuantizeNf4(stored.flatten(0, -2), at::kCPU), at::kFloat)
        .view(stored.sizes());
  }

  std::string InPeft(const std::string& tensor) const { return PeftName(model_, base_, tensor); }

  const Adapter& adapter_;
  const ModelConfig& model_;
  WeightSource base_;
  std::set<std::string> linear_;
  std::optional<at::ScalarType> dtype_;
  std::map<std::string, const AdapterLayout::Module*> pending_;
  double squared_update_ = 0;
  double squared_error_ = 0;
};

}  // namespace

absl::Status WriteAdapterWeights(const fs::path& adapter, const ModelConfig& model,
                                 const fs::path& destination, AdapterNames names) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  std::map<std::string, at::Tensor> tensors;
  const char* const tower =
      names == AdapterNames::kVllm ? ".vision_tower.vision_model." : ".vision_tower.";
  for (const auto& [name, factor] : NamedFactors(read.layout, read.flat, kPeftPrefix))
    tensors[absl::StrReplaceAll(name, {{".vision_tower.", tower}})] = factor;
  return WriteSafetensors(destination / kPeftWeightsFile, tensors);
}

absl::StatusOr<double> RoundingError(const fs::path& adapter, const ModelConfig& model,
                                     const fs::path& base, const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  ASSIGN_OR_RETURN(const std::vector<fs::path> shards, WeightFiles(base));
  ASSIGN_OR_RETURN(WeightSource weights, WeightSource::Open(base, {}));
  Merger merger(read, model, options.dtype, std::move(weights));
  for (const fs::path& shard : shards) {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(shard));
    for (const auto& [name, entry] : file.header()) {
      if (options.cancelled()) return absl::CancelledError("the export was stopped");
      if (merger.Adapts(name)) RETURN_IF_ERROR(merger.Read(name).status());
    }
  }
  return merger.error();
}

absl::Status WriteMergedWeights(const fs::path& adapter, const ModelConfig& model,
                                const fs::path& base, const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  ASSIGN_OR_RETURN(const std::vector<fs::path> shards, WeightFiles(base));
  ASSIGN_OR_RETURN(WeightSource weights, WeightSource::Open(base, {}));
  Merger merger(read, model, options.dtype, std::move(weights));
  std::map<std::string, std::string> shard_of;
  size_t bytes = 0, written = 0;
  int files = 0;
  std::map<std::string, at::Tensor> tensors;
  const auto write = [&](const fs::path& shard) {
    const std::string name = model.quantization ? absl::StrFormat("model-%05d.safetensors", ++files)
                                                : shard.filename().string();
    for (const auto& [tensor, values] : tensors) shard_of[tensor] = name;
    written = bytes;
    return WriteSafetensors(options.destination / name, std::exchange(tensors, {}));
  };
  // A quantised shard would grow up to eightfold, so it is written in parts.
  constexpr size_t kPartBytes = size_t{2} << 30;
  for (const fs::path& shard : shards) {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(shard));
    for (const auto& [stored, entry] : file.header()) {
      if (options.cancelled()) return absl::CancelledError("the export was stopped");
      const std::optional<std::string> name = PlainName(stored);
      if (!name) continue;
      if (model.quantization && bytes - written > kPartBytes) RETURN_IF_ERROR(write(shard));
      ASSIGN_OR_RETURN(tensors[*name], merger.Read(*name));
      bytes += tensors[*name].nbytes();
    }
    RETURN_IF_ERROR(write(shard));
  }
  RETURN_IF_ERROR(merger.Finish(base));
  if (IsFile(options.destination / "model.safetensors")) return absl::OkStatus();
  const Json index = {{"metadata", {{"total_size", bytes}}}, {"weight_map", shard_of}};
  return WriteFileAtomically(options.destination / "model.safetensors.index.json",
                             DumpJson(index, 2) + "\n");
}

}  // namespace cohort
