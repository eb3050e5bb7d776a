#include <vector>

#include "services/cli/command.h"

namespace cohort {

// Each of these is in its own <name>_command.cc.

}  // namespace cohort

int main(int argc, char** argv) {
  // In the order of --help.
  const std::vector<cohort::CommandEntry> commands = {
      // {"name", cohort::DefineName, "What it does"},
  };
  return cohort::RunCommandLine(commands, argc, argv);
}
