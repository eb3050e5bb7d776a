#include "cli/export/instructions.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "job/methods.h"
#include "runtime/base/json.h"
#include "runtime/base/proto_json.h"
#include "runtime/base/strings.h"
#include "text/chat_template.h"

namespace cohort {
namespace {

constexpr const char* kLoadInPython = R"(from transformers import $0, AutoProcessor
processor = AutoProcessor.from_pretrained($1)
model = $0.from_pretrained($2))";

// What a client must add to its requests, and what the server needs installed.
std::string Notes(const v1::AdapterRecord& adapter, const Serving& serving) {
  std::string notes;
  const v1::DatasetSpec& rows = adapter.job().dataset();
  if (rows.has_system_prompt() || rows.has_prompt_template())
    notes += "Prompts need the system prompt or the template that README.md shows.\n";
  if (!adapter.job().stop_strings().empty()) {
    const auto& stops = adapter.job().stop_strings();
    notes += "Requests need \"stop\": " + DumpJson(std::vector(stops.begin(), stops.end())) + ".\n";
  }
  if (!serving.adapter.empty())
    notes += "Ask vLLM for the model `cohort`. Its base is served too.\n";
  if (!serving.adapter.empty() && serving.bitsandbytes)
    notes += "For 4 bits, vLLM needs: pip install vllm-bnb-plugin\n";
  return notes.empty() ? "" : notes + "\n";
}

std::string ShellWord(const std::string& text) {
  const bool plain = std::ranges::all_of(
      text, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/._-=", c); });
  return plain ? text : absl::StrCat("'", absl::StrReplaceAll(text, {{"'", "'\\''"}}), "'");
}

std::string PythonString(const std::string& text) { return DumpJson(text); }

const char* ModelClass(const ModelConfig& model) {
  return model.module_prefix == "model." ? "AutoModelForCausalLM" : "AutoModelForImageTextToText";
}

// vLLM takes only these values for --max-lora-rank.
int ServedRank(int rank) {
  for (const int allowed : {8, 16, 32, 64, 128, 256, 320, 512}) {
    if (rank <= allowed) return allowed;
  }
  return rank;
}

std::string AdapterArguments(const v1::AdapterRecord& adapter, const ModelConfig& model,
                             const fs::path& exported, const Serving& serving) {
  std::string serve = ShellWord(adapter.model());
  if (!adapter.model_revision().empty())
    absl::StrAppend(&serve, " --revision ", ShellWord(adapter.model_revision()));
  if (model.quantization && model.quantization->on_load) serve += " --quantization bitsandbytes";
  absl::StrAppend(&serve, " --enable-lora --max-lora-rank ", ServedRank(serving.lora.rank),
                  " --lora-modules ", ShellWord("cohort=" + serving.adapter.string()));
  if (serving.lora.TargetsTower()) serve += " --enable-tower-connector-lora";
  // vLLM reads the base's chat template and image settings, not those beside the adapter.
  if (adapter.has_chat_template())
    absl::StrAppend(&serve, " --chat-template ", ShellWord(exported / kChatTemplateFile));
  Json pixels = Json::object();
  if (adapter.has_min_pixels()) pixels["min_pixels"] = adapter.min_pixels();
  if (adapter.has_max_pixels()) pixels["max_pixels"] = adapter.max_pixels();
  if (model.vision && !model.vision->is_gemma() && !pixels.empty()) {
    absl::StrAppend(&serve, " --mm-processor-kwargs ", ShellWord(DumpJson(pixels)));
  }
  return serve;
}

// Without these, vLLM renders and samples as the base's own files say.
std::string PolicyArguments(const v1::JobSpec& job) {
  std::string serve;
  if (job.has_chat_template_kwargs()) {
    serve += " --default-chat-template-kwargs " +
             ShellWord(DumpJson(ToJson(job.chat_template_kwargs())));
  }
  if (!job.has_temperature() || !MethodOf(job).samples) return serve;
  const Json sampling = {{"temperature", job.temperature()},
                         {"top_p", job.top_p()},
                         {"top_k", job.top_k()},
                         {"repetition_penalty", 1.0}};
  return serve + " --override-generation-config " + ShellWord(DumpJson(sampling));
}

}  // namespace

std::string PythonForAdapter(const fs::path& exported, const v1::AdapterRecord& adapter,
                             const ModelConfig& model) {
  if (model.mixture.experts > 0 && model.quantization && model.quantization->on_load) {
    return "# transformers leaves experts unquantised, so it lacks this adapter's base.\n"
           "# Run `cohort export --merge` on this folder, and load the result.";
  }
  std::string imports = "from peft import PeftModel\n";
  std::string base = PythonString(adapter.model());
  if (!adapter.model_revision().empty())
    absl::StrAppend(&base, ", revision=", PythonString(adapter.model_revision()));
  if (model.quantization && model.quantization->on_load) {
    imports += "from transformers import BitsAndBytesConfig\n";
    base += R"(, quantization_config=BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4",
    llm_int8_skip_modules=["lm_head", "model.visual", "model.vision_tower"]))";
  }
  const std::string folder = PythonString(exported);
  return absl::StrCat(imports, absl::Substitute(kLoadInPython, ModelClass(model), folder, base),
                      "\nmodel = PeftModel.from_pretrained(model, ", folder, ")");
}

std::string PythonForMerged(const fs::path& exported, const ModelConfig& model) {
  return absl::Substitute(kLoadInPython, ModelClass(model), PythonString(exported),
                          PythonString(exported));
}

std::string Instructions(const fs::path& exported, const v1::AdapterRecord& adapter,
                         const ModelConfig& model, const Serving& serving) {
  // Left to itself, vLLM would round float32 weights to 16 bits.
  const std::string serve = serving.adapter.empty()
                                ? ShellWord(exported) + (serving.float32 ? " --dtype float32" : "")
                                : AdapterArguments(adapter, model, exported, serving);
  std::string python = serving.merged ? PythonForMerged(exported, model)
                                      : PythonForAdapter(exported, adapter, model);
  if (adapter.job().has_chat_template_kwargs()) {
    python +=
        "\n# Give apply_chat_template " + DumpJson(ToJson(adapter.job().chat_template_kwargs()));
  }
  return absl::StrCat(Notes(adapter, serving), "Serve it with vLLM:\n\n  vllm serve ", serve,
                      PolicyArguments(adapter.job()), "\n\nLoad it in Python:\n\n  ",
                      Hanging(python));
}

}  // namespace cohort
