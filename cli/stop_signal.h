#pragma once

#include <functional>

namespace cohort {

// From now on SIGINT, SIGTERM and SIGHUP only make the returned function true, and a second signal
// ends the process at once. A closed pipe fails the write and no longer ends the process.
std::function<bool()> StopOnSignal();

}  // namespace cohort
