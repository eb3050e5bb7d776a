#include "cli/commands/trained_model.h"

#include "absl/strings/match.h"
#include "cli/export/trained_adapter.h"
#include "cli/process_flags.h"
#include "job/file/settings.h"
#include "runtime/base/log.h"
#include "runtime/base/status.h"

namespace cohort {
namespace {

v1::JobSpec JobToSample(const TrainedAdapter& adapter) {
  const v1::AdapterRecord& record = adapter.record;
  v1::JobSpec job = record.job();
  job.clear_method();
  job.set_model(record.model());
  job.set_model_revision(record.model_revision());
  job.set_load_in_4bit(record.load_in_4bit());
  job.mutable_lora()->set_init_from(adapter.folder);
  if (record.has_min_pixels()) job.set_min_pixels(record.min_pixels());
  if (record.has_max_pixels()) job.set_max_pixels(record.max_pixels());
  if (record.has_chat_template()) job.set_chat_template_text(record.chat_template());
  FillDefaults(job);
  return job;
}

}  // namespace

void TrainedModel::AddFlags(Command& command) {
  command.Add("RUN", &run_, "An output folder, a checkpoint in it, or a PEFT folder");
  command.Add("--max-context", &max_context_, "The most tokens of a prompt and its answer together",
              {.range = {2, 1 << 20}});
  command.Add("--dtype", &dtype_, "auto is bfloat16, except on a CPU without instructions for it",
              {.choices = {"auto", "bfloat16", "float32"}});
  command.Add("--base", &base_, "Where the base model is, if it has moved",
              {.value_name = "MODEL"});
  command.Add("--allow-other-base", &allow_other_base_,
              "Go on if the adapter was trained on another model");
  AddDeviceFlags(command, options_);
}

absl::StatusOr<ChatModel*> TrainedModel::Load(const std::function<bool()>& cancelled) {
  ASSIGN_OR_RETURN(TrainedAdapter adapter, FindTrainedAdapter(run_));
  ASSIGN_OR_RETURN(const fs::path base,
                   FindBase(adapter.record, base_, /*weights=*/true, cancelled));
  if (!adapter.record.warning().empty()) LogWarning(adapter.record.warning());
  v1::JobSpec job = JobToSample(adapter);
  job.set_dtype(dtype_);
  ASSIGN_OR_RETURN(process_, Process::Start(options_, {.generates = true, .networked = false}, 0,
                                            /*checks=*/true));
  auto loaded =
      Catching([&] { return ChatModel::Load(process_->device(), job, max_context_, cancelled); });
  // Loading has read the weights, so the check need read them only if they seem to differ.
  if (loaded.ok() && (*loaded)->base_fingerprint() == adapter.record.model_fingerprint())
    adapter.record.clear_model_fingerprint();
  if (!allow_other_base_) RETURN_IF_ERROR(CheckBase(adapter, base, cancelled));
  if (absl::StrContains(loaded.status().message(), "_length"))
    return InputError(loaded.status().message(), " Here, --max-context sets those lengths.");
  ASSIGN_OR_RETURN(model_, std::move(loaded));
  return model_.get();
}

std::string TrainedModel::name() const { return fs::canonical(run_).filename(); }

}  // namespace cohort
