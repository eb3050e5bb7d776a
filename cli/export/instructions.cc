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

constexpr const char* kLayout = R"(Serve it with vLLM:

  vllm serve $0

Load it in Python:

$1  from transformers import $2, AutoProcessor
  processor = AutoProcessor.from_pretrained($3)
  model = $2.from_pretrained($4))";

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

std::string AdapterInstructions(const fs::path& exported, const v1::AdapterRecord& adapter,
                                const ModelConfig& model, int rank) {
  std::string serve = ShellWord(adapter.model());
  std::string base = PythonString(adapter.model());
  if (!adapter.model_revision().empty()) {
    absl::StrAppend(&serve, " --revision ", ShellWord(adapter.model_revision()));
    absl::StrAppend(&base, ", revision=", PythonString(adapter.model_revision()));
  }
  std::string imports = "  from peft import PeftModel\n";
  if (model.quantization && model.quantization->on_load) {
    serve += " --quantization bitsandbytes";
    imports += "  from transformers import BitsAndBytesConfig\n";
    base += R"(, quantization_config=BitsAndBytesConfig(
      load_in_4bit=True, bnb_4bit_quant_type="nf4",
      llm_int8_skip_modules=["lm_head", "model.visual", "model.vision_tower"]))";
  }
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
  const std::string folder = PythonString(exported);
  return absl::StrCat(absl::Substitute(kLayout, serve, imports, ModelClass(model), folder, base),
                      "\n  model = PeftModel.from_pretrained(model, ", folder, ")");
}

std::string MergedInstructions(const fs::path& exported, const ModelConfig& model, bool widened) {
  const std::string folder = PythonString(exported);
  // Left to itself, vLLM would round float32 weights to 16 bits.
  return absl::Substitute(kLayout, ShellWord(exported) + (widened ? " --dtype float32" : ""), "",
                          ModelClass(model), folder, folder);
}

}  // namespace cohort
