#include "model/config/image_processor.h"

#include "runtime/base/files.h"
#include "runtime/base/json.h"
#include "runtime/base/status.h"

namespace cohort {

absl::StatusOr<Json> ReadImageProcessor(const fs::path& folder) {
  if (const fs::path file = folder / "processor_config.json"; IsFile(file)) {
    ASSIGN_OR_RETURN(const Json processor, ReadJsonFile(file));
    if (processor.contains("image_processor")) return processor["image_processor"];
  }
  const fs::path file = folder / "preprocessor_config.json";
  return IsFile(file) ? ReadJsonFile(file) : Json::object();
}

}  // namespace cohort
