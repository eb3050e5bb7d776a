#include "cli/export/export.h"

#include <cmath>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "cli/export/instructions.h"
#include "cli/export/model_card.h"
#include "cli/export/trained_adapter.h"
#include "cli/export/weights.h"
#include "learner/output/adapter_record.h"
#include "model/config/image_processor.h"
#include "model/config/lora_config.h"
#include "model/hub/model_files.h"
#include "model/lora/peft.h"
#include "runtime/base/log.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/status.h"
#include "text/chat_template.h"

namespace cohort {
namespace {

absl::Status WriteJson(const fs::path& path, const Json& json) {
  return WriteFileAtomically(path, DumpJson(json, 2) + "\n");
}

// All but config.json, which would make an adapter's folder look like a model's.
absl::Status CopyCompanions(const v1::AdapterRecord& record, const fs::path& base,
                            const fs::path& destination) {
  if (record.has_chat_template())
    RETURN_IF_ERROR(WriteFileAtomically(destination / kChatTemplateFile, record.chat_template()));
  for (const std::string name : kModelFiles) {
    const bool replaced = record.has_chat_template() && absl::StrContains(name, "chat_template");
    if (name == "config.json" || replaced || !IsFile(base / name)) continue;
    ASSIGN_OR_RETURN(const std::string bytes, ReadFile(base / name));
    RETURN_IF_ERROR(CreateFolders((destination / name).parent_path()));
    RETURN_IF_ERROR(WriteFileAtomically(destination / name, bytes));
  }
  return absl::OkStatus();
}

// Makes the processor resize images as they were resized in training.
absl::Status WritePixelLimits(const TrainedAdapter& adapter, const fs::path& destination) {
  // An adapter that was exported before has its limits beside it.
  ASSIGN_OR_RETURN(Json images, ReadImageProcessor(adapter.folder));
  if (images.empty()) {
    ASSIGN_OR_RETURN(images, ReadImageProcessor(destination));
  }
  if (!images.contains("size")) images["size"] = Json::object();
  const auto set = [&](int64_t area, const char* name, const char* older_name) {
    if (area > 0) images["size"][name] = area;
    if (area > 0 && images.contains(older_name)) images[older_name] = area;
  };
  set(adapter.record.min_pixels(), "shortest_edge", "min_pixels");
  set(adapter.record.max_pixels(), "longest_edge", "max_pixels");
  if (images["size"].empty()) images.erase("size");
  if (const fs::path file = destination / "processor_config.json"; IsFile(file)) {
    ASSIGN_OR_RETURN(Json processor, ReadJsonFile(file));
    if (processor.contains("image_processor")) processor["image_processor"] = images;
    RETURN_IF_ERROR(WriteJson(file, processor));
  }
  return WriteJson(destination / "preprocessor_config.json", images);
}

void SetDtype(Json& config, const std::string& dtype) {
  if (config.contains("torch_dtype")) config["torch_dtype"] = dtype;
  config["dtype"] = dtype;
  for (const char* part : {"text_config", "vision_config"}) {
    if (config.contains(part) && config[part].is_object()) SetDtype(config[part], dtype);
  }
}

// The file that makes the folder loadable is written last, here and in WriteMerged.
absl::Status WriteAdapter(const TrainedAdapter& adapter, const ModelConfig& model,
                          const LoraConfig& lora, const fs::path& destination, AdapterNames names) {
  RETURN_IF_ERROR(CreateFolders(destination));
  RETURN_IF_ERROR(WriteAdapterWeights(adapter.folder, model, destination, names));
  ASSIGN_OR_RETURN(Json config, ReadJsonFile(adapter.folder / "adapter_config.json"));
  const v1::AdapterRecord& record = adapter.record;
  config["base_model_name_or_path"] = record.model();
  config["revision"] = record.model_revision().empty() ? Json() : Json(record.model_revision());
  // Its own may name modules as an earlier release of transformers did.
  ASSIGN_OR_RETURN(const Json present, ParseJson(PeftConfigJson(lora, model, "")));
  config["target_modules"] = present["target_modules"];
  for (const char* name : {"exclude_modules", "layers_to_transform", "layers_pattern"})
    config.erase(name);
  RETURN_IF_ERROR(WriteFileAtomically(destination / kAdapterRecordFile, ToJsonFile(record)));
  return WriteJson(destination / "adapter_config.json", config);
}

// Returns whether the weights are float32.
absl::StatusOr<bool> WriteMerged(const TrainedAdapter& adapter, const ModelConfig& model,
                                 const fs::path& base, ExportOptions options) {
  // No narrower type holds the values of quantised weights exactly.
  if (options.dtype == "auto" && model.quantization) options.dtype = "float32";
  if (options.dtype == "auto") {
    ASSIGN_OR_RETURN(const double error, RoundingError(adapter.folder, model, base, options));
    if (error > kMostRoundingError) {
      options.dtype = "float32";
      LogInfo(
          "writing float32, since rounding to the base's type would change the adapter's update "
          "by ",
          std::llround(100 * error), "%. --dtype bfloat16 accepts that.");
    }
  }
  RETURN_IF_ERROR(WriteMergedWeights(adapter.folder, model, base, options));
  ASSIGN_OR_RETURN(Json config, ReadJsonFile(base / "config.json"));
  config.erase("quantization_config");
  if (options.dtype != "auto") SetDtype(config, options.dtype);
  RETURN_IF_ERROR(WriteJson(options.destination / "config.json", config));
  return config["dtype"] == "float32" || config["torch_dtype"] == "float32";
}

absl::StatusOr<Serving> WriteWeights(const TrainedAdapter& adapter, const ModelConfig& model,
                                     const fs::path& base, const ExportOptions& options) {
  const fs::path folder = fs::canonical(options.destination);
  Serving serving = {.merged = options.merge};
  ASSIGN_OR_RETURN(serving.lora, InspectPeftAdapter(adapter.folder, model));
  ASSIGN_OR_RETURN(Json config, ReadJsonFile(base / "config.json"));
  serving.bitsandbytes = (model.quantization && model.quantization->on_load) ||
                         config["quantization_config"]["quant_method"] == "bitsandbytes";
  if (options.merge) {
    ASSIGN_OR_RETURN(serving.float32, WriteMerged(adapter, model, base, options));
  } else {
    RETURN_IF_ERROR(WriteAdapter(adapter, model, serving.lora, folder, AdapterNames::kPeft));
    serving.adapter = folder;
  }
  // vLLM has no DeltaNet in float32, and passes over a Gemma 3 tower's tensors under PEFT's names.
  const bool needs_own = options.merge ? serving.float32 && model.is_recurrent()
                                       : serving.lora.TargetsTower() && model.vision->is_gemma();
  if (!needs_own) return serving;
  serving.adapter = folder / "vllm";
  RETURN_IF_ERROR(WriteAdapter(adapter, model, serving.lora, serving.adapter, AdapterNames::kVllm));
  return serving;
}

}  // namespace

absl::StatusOr<std::string> Export(const ExportOptions& options) {
  if (!options.merge && options.dtype != "auto") {
    return InputError("--dtype needs --merge. An adapter is always written in float32.");
  }
  const fs::path& destination = options.destination;
  std::error_code ignored;
  const bool existed = IsTaken(destination);
  if (existed && !(IsFolder(destination) && fs::is_empty(destination, ignored))) {
    return InputError(destination.string(), " is in use. Give a new or empty folder.");
  }
  ASSIGN_OR_RETURN(TrainedAdapter adapter, FindTrainedAdapter(options.run));
  ASSIGN_OR_RETURN(const fs::path base, FindBase(adapter.record, options.base,
                                                 /*weights=*/options.merge, options.cancelled));
  ASSIGN_OR_RETURN(const ModelConfig published, LoadModelConfig(base));
  const ModelConfig model = AsLoaded(published, adapter.record.load_in_4bit());
  LogInfo("exporting ", adapter.folder.string(), ", an adapter for ", adapter.record.model(),
          model.quantization && !published.quantization ? " in NF4" : "");
  if (!options.allow_other_base) RETURN_IF_ERROR(CheckBase(adapter, base, options.cancelled));

  RETURN_IF_ERROR(CreateFolders(destination));
  absl::Cleanup undo = [&] {
    for (const fs::path& entry : fs::directory_iterator(destination, ignored)) {
      fs::remove_all(entry, ignored);
    }
    if (!existed) fs::remove(destination, ignored);
  };
  RETURN_IF_ERROR(CopyCompanions(adapter.record, base, destination));
  if (model.vision && !model.vision->is_gemma())
    RETURN_IF_ERROR(WritePixelLimits(adapter, destination));
  RETURN_IF_ERROR(WriteFileAtomically(destination / "README.md",
                                      ModelCard(adapter.record, model, options.merge)));
  ASSIGN_OR_RETURN(const Serving serving, WriteWeights(adapter, model, base, options));
  std::move(undo).Cancel();
  if (!adapter.record.warning().empty()) LogWarning(adapter.record.warning());
  return Instructions(fs::canonical(destination), adapter.record, model, serving);
}

}  // namespace cohort
