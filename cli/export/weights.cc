#include "cli/export/weights.h"

#include <algorithm>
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

double SquaredNorm(const at::Tensor& tensor) {
  return tensor.flatten().dot(tensor.flatten()).item<double>();
}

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

  // Of what Read gives for a tensor of this file.
  absl::StatusOr<TensorForm> FormOf(const SafetensorsFile& file, const std::string& name) {
    if (IsQuantized(base_, name)) {
      ASSIGN_OR_RETURN(const kernels::QuantizedMatrix matrix, ReadQuantized(base_, name));
      return TensorForm{dtype_.value_or(at::kFloat), {matrix.rows(), matrix.columns()}};
    }
    ASSIGN_OR_RETURN(const at::ScalarType type, file.TypeOf(name));
    return TensorForm{dtype_.value_or(type), file.header().at(name).shape};
  }

  absl::StatusOr<at::Tensor> Read(const std::string& name) {
    const auto adapted = pending_.extract(InPeft(name));
    ASSIGN_OR_RETURN(const at::Tensor stored, BaseValues(name));
    at::Tensor merged = stored.to(dtype_.value_or(stored.scalar_type()));
    if (adapted.empty()) return merged;
    const AdapterLayout::Module& module = *adapted.mapped();
    const AdapterLayout& layout = adapter_.layout;
    if (stored.sizes().vec() != std::vector<int64_t>{module.outputs, module.inputs})
      return InputError("the tensor ", name, " does not have the shape that the config implies");
    const at::Tensor a = layout.A(adapter_.flat, module).mul(layout.config().Scale());
    const at::Tensor b = layout.B(adapter_.flat, module);
    // In blocks that stay in the CPU's cache.
    const int64_t rows = std::max<int64_t>((1 << 16) / module.inputs, 16);
    for (int64_t first = 0; first < module.outputs; first += rows) {
      const auto block = [&](const at::Tensor& all) { return all.slice(0, first, first + rows); };
      const at::Tensor sum = block(b).mm(a);
      squared_update_ += SquaredNorm(sum);
      block(merged).copy_(sum.add_(block(stored)));
      squared_error_ += SquaredNorm(sum.sub_(block(merged)));
    }
    return merged;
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
  std::map<std::string, TensorForm> forms;
  const auto make = [&](const std::string& name) -> absl::StatusOr<at::Tensor> {
    if (options.cancelled()) return absl::CancelledError("the export was stopped");
    return merger.Read(name);
  };
  const auto write = [&](const fs::path& shard) {
    const std::string name = model.quantization ? absl::StrFormat("model-%05d.safetensors", ++files)
                                                : shard.filename().string();
    for (const auto& [tensor, form] : forms) shard_of[tensor] = name;
    written = bytes;
    return WriteSafetensors(options.destination / name, std::exchange(forms, {}), make);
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
      ASSIGN_OR_RETURN(forms[*name], merger.FormOf(file, *name));
      bytes += forms[*name].bytes();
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
