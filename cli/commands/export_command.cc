#include "cli/command.h"
#include "cli/export/export.h"
#include "cli/stop_signal.h"
#include "runtime/base/status.h"

namespace cohort {

void DefineExport(Command& command) {
  auto& options = command.Keep<ExportOptions>();
  command.Add("RUN", &options.run, "An output folder, a checkpoint in it, or a PEFT folder");
  command.Add("DIR", &options.destination, "A new or empty folder to write");
  command.Add("--merge", &options.merge, "Write a whole model, with the adapter added in");
  command.Add("--dtype", &options.dtype,
              "The type of merged weights; auto keeps the base's unless that loses the update",
              {.choices = {"auto", "bfloat16", "float32"}});
  command.Add("--base", &options.base, "Where the base model is, if it has moved",
              {.value_name = "MODEL"});
  command.Add("--allow-other-base", &options.allow_other_base,
              "Go on if the adapter was trained on another model");
  command.Run([&options]() -> absl::Status {
    options.cancelled = StopOnSignal();
    ASSIGN_OR_RETURN(const std::string instructions, Export(options));
    PrintLine(instructions);
    return absl::OkStatus();
  });
}

}  // namespace cohort
