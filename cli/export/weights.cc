#include "cli/export/weights.h"

#include <cmath>

#include "model/lora/peft.h"
#include "model/weights/weight_source.h"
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
  Merger(const Adapter& adapter, const ModelConfig& model, const std::string& dtype)
      : adapter_(adapter), model_(model) {
    if (dtype != "auto") dtype_ = dtype == "float32" ? at::kFloat : at::kBFloat16;
    for (const AdapterLayout::Module& module : adapter.layout.modules()) {
      pending_[module.name + ".weight"] = &module;
    }
  }

  bool Adapts(const std::string& name) const { return pending_.contains(ModuleName(name)); }
  double error() const {
    return squared_update_ > 0 ? std::sqrt(squared_error_ / squared_update_) : 0;
  }

  absl::StatusOr<at::Tensor> Read(const SafetensorsFile& file, const std::string& name) {
    const auto adapted = pending_.extract(ModuleName(name));
    if (adapted.empty()) {
      ASSIGN_OR_RETURN(const at::Tensor stored, file.Read(name));
      return stored.to(dtype_.value_or(stored.scalar_type()));
    }
    const AdapterLayout::Module& module = *adapted.mapped();
    const AdapterLayout& layout = adapter_.layout;
    ASSIGN_OR_RETURN(const at::Tensor stored, file.Read(name, {module.outputs, module.inputs}));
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
  std::string ModuleName(const std::string& tensor) const {
    return tensor.starts_with(model_.tensor_prefix)
               ? model_.module_prefix + tensor.substr(model_.tensor_prefix.size())
               : tensor;
  }

  const Adapter& adapter_;
  const ModelConfig& model_;
  std::optional<at::ScalarType> dtype_;
  std::map<std::string, const AdapterLayout::Module*> pending_;
  double squared_update_ = 0;
  double squared_error_ = 0;
};

}  // namespace

absl::Status WriteAdapterWeights(const fs::path& adapter, const ModelConfig& model,
                                 const fs::path& destination) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  return WriteSafetensors(destination / kPeftWeightsFile,
                          NamedFactors(read.layout, read.flat, kPeftPrefix));
}

absl::StatusOr<double> RoundingError(const fs::path& adapter, const ModelConfig& model,
                                     const fs::path& base, const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  ASSIGN_OR_RETURN(const std::vector<fs::path> shards, WeightFiles(base));
  Merger merger(read, model, options.dtype);
  for (const fs::path& shard : shards) {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(shard));
    for (const auto& [name, entry] : file.header()) {
      if (options.cancelled()) return absl::CancelledError("the export was stopped");
      if (merger.Adapts(name)) RETURN_IF_ERROR(merger.Read(file, name).status());
    }
  }
  return merger.error();
}

absl::Status WriteMergedWeights(const fs::path& adapter, const ModelConfig& model,
                                const fs::path& base, const ExportOptions& options) {
  ASSIGN_OR_RETURN(const Adapter read, ReadAdapter(adapter, model));
  ASSIGN_OR_RETURN(const std::vector<fs::path> shards, WeightFiles(base));
  Merger merger(read, model, options.dtype);
  std::map<std::string, std::string> shard_of;
  size_t bytes = 0;
  for (const fs::path& shard : shards) {
    ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(shard));
    std::map<std::string, at::Tensor> tensors;
    for (const auto& [name, entry] : file.header()) {
      if (options.cancelled()) return absl::CancelledError("the export was stopped");
      ASSIGN_OR_RETURN(tensors[name], merger.Read(file, name));
      shard_of[name] = shard.filename();
      bytes += tensors[name].nbytes();
    }
    RETURN_IF_ERROR(WriteSafetensors(options.destination / shard.filename(), tensors));
  }
  RETURN_IF_ERROR(merger.Finish(base));
  if (shards.front().filename() == "model.safetensors") return absl::OkStatus();
  const Json index = {{"metadata", {{"total_size", bytes}}}, {"weight_map", shard_of}};
  return WriteFileAtomically(options.destination / "model.safetensors.index.json",
                             DumpJson(index, 2) + "\n");
}

}  // namespace cohort
