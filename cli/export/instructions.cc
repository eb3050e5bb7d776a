#include "cli/export/instructions.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "runtime/base/json.h"
#include "text/chat_template.h"

namespace cohort {
namespace {

constexpr const char* kLoadInPython = R"(from transformers import $0, AutoProcessor
processor = AutoProcessor.from_pretrained($1)
model = $0.from_pretrained($2))";

std::string Instructions(const std::string& vllm_arguments, const std::string& python) {
  return absl::StrCat("Serve it with vLLM:\n\n  vllm serve ", vllm_arguments,
                      "\n\nLoad it in Python:\n\n  ",
                      absl::StrReplaceAll(python, {{"\n", "\n  "}}));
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

}  // namespace

std::string PythonForAdapter(const fs::path& exported, const v1::AdapterRecord& adapter,
                             const ModelConfig& model) {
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

std::string AdapterInstructions(const fs::path& exported, const v1::AdapterRecord& adapter,
                                const ModelConfig& model, int rank) {
  std::string serve = ShellWord(adapter.model());
  if (!adapter.model_revision().empty())
    absl::StrAppend(&serve, " --revision ", ShellWord(adapter.model_revision()));
  if (model.quantization && model.quantization->on_load) serve += " --quantization bitsandbytes";
  absl::StrAppend(&serve, " --enable-lora --max-lora-rank ", ServedRank(rank), " --lora-modules ",
                  ShellWord("cohort=" + exported.string()));
  // vLLM reads the base's chat template and image settings, not those beside the adapter.
  if (adapter.has_chat_template())
    absl::StrAppend(&serve, " --chat-template ", ShellWord(exported / kChatTemplateFile));
  Json pixels = Json::object();
  if (adapter.has_min_pixels()) pixels["min_pixels"] = adapter.min_pixels();
  if (adapter.has_max_pixels()) pixels["max_pixels"] = adapter.max_pixels();
  if (model.vision && !model.vision->is_gemma() && !pixels.empty()) {
    absl::StrAppend(&serve, " --mm-processor-kwargs ", ShellWord(DumpJson(pixels)));
  }
  return Instructions(serve, PythonForAdapter(exported, adapter, model));
}

std::string MergedInstructions(const fs::path& exported, const ModelConfig& model, bool widened) {
  // Left to itself, vLLM would round float32 weights to 16 bits.
  return Instructions(ShellWord(exported) + (widened ? " --dtype float32" : ""),
                      PythonForMerged(exported, model));
}

}  // namespace cohort
