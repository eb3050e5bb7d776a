#include "cli/export/model_card.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cli/export/instructions.h"
#include "learner/output/adapter_record.h"
#include "runtime/base/proto_json.h"

namespace cohort {
namespace {

// No text can close the fence around it.
std::string Fenced(const std::string& title, const std::string& text,
                   const char* language = "text") {
  std::string fence = "```";
  while (absl::StrContains(text, fence)) fence += fence;
  return text.empty()
             ? ""
             : absl::StrCat("\n", title, ":\n\n", fence, language, "\n", text, "\n", fence, "\n");
}

// JSON values are YAML too.
std::string CardMetadata(const v1::AdapterRecord& adapter, const ModelConfig& model, bool merged) {
  const v1::JobSpec& job = adapter.job();
  Json fields = {{"library_name", merged ? "transformers" : "peft"},
                 {"pipeline_tag", model.vision ? "image-text-to-text" : "text-generation"},
                 {"tags", Json::array({"cohort", "lora"})}};
  if (job.has_method()) fields["tags"].push_back(job.method());
  if (fs::path(adapter.model()).is_relative())
    fields.update({{"base_model", adapter.model()},
                   {"base_model_relation", merged ? "finetune" : "adapter"}});
  for (const std::string& id : job.dataset().path()) fields["datasets"].push_back(id);
  std::string yaml = "---\n";
  for (const auto& [name, value] : fields.items())
    absl::StrAppend(&yaml, name, ": ", DumpJson(value), "\n");
  return yaml + "---\n";
}

}  // namespace

std::string ModelCard(const v1::AdapterRecord& adapter, const ModelConfig& model, bool merged) {
  const v1::JobSpec& job = adapter.job();
  v1::AdapterRecord shown = adapter;
  if (const fs::path base = adapter.model(); base.is_absolute()) shown.set_model(base.filename());

  std::string facts = absl::StrCat("base model: ", shown.model());
  if (!adapter.model_revision().empty()) absl::StrAppend(&facts, " at ", adapter.model_revision());
  if (adapter.load_in_4bit()) facts += ", quantised to NF4";
  if (job.has_method()) absl::StrAppend(&facts, "\nmethod: ", job.method());
  if (adapter.last_step() > 0)
    absl::StrAppend(&facts, "\nstep: ", adapter.step(), " of ", adapter.last_step());
  if (adapter.has_min_pixels()) absl::StrAppend(&facts, "\nmin_pixels: ", adapter.min_pixels());
  if (adapter.has_max_pixels()) absl::StrAppend(&facts, "\nmax_pixels: ", adapter.max_pixels());
  if (job.has_chat_template_kwargs())
    absl::StrAppend(&facts,
                    "\nchat_template_kwargs: ", DumpJson(ToJson(job.chat_template_kwargs())));
  if (!adapter.warning().empty()) absl::StrAppend(&facts, "\nwarning: ", adapter.warning());

  return absl::StrCat(
      CardMetadata(adapter, model, merged), "\n# ",
      merged ? "A model with a LoRA adapter merged in" : "A LoRA adapter", "\n",
      Fenced("It was trained with Cohort", facts),
      Fenced("Its system prompt in training", job.dataset().system_prompt()),
      Fenced("The template of its prompts", job.dataset().prompt_template()),
      Fenced("From this folder",
             merged ? PythonForMerged(".", model) : PythonForAdapter(".", shown, model), "python"),
      "\nThe base model's licence applies to its weights.\n");
}

}  // namespace cohort
