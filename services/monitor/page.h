#pragma once

#include <string>

#include "runtime/base/json_fwd.h"
#include "services/monitor/snapshot.h"

namespace cohort {

// The part of the page's data that is not about one job.
Json SnapshotToJson(const Snapshot& now);

// One HTML file that holds `data` and the script that draws it. Its policy lets it load nothing
// and run no other script.
std::string RenderPage(const Json& data);

}  // namespace cohort
