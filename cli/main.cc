#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cli/command.h"
#include "cli/doctor/probes.h"
#include "cli/job_commands.h"
#include "runtime/base/status.h"
#include "runtime/comm/collective.h"

namespace cohort {

// Each of these is in its own <name>_command.cc.
void DefineInit(Command& command);
void DefineCheck(Command& command);
void DefineScore(Command& command);
void DefineTrain(Command& command);
void DefineEval(Command& command);
void DefineChat(Command& command);
void DefineServe(Command& command);
void DefineExport(Command& command);
void DefineBench(Command& command);
void DefineLearner(Command& command);
void DefineRollout(Command& command);
void DefineDoctor(Command& command);
void DefineCompletion(Command& command);

}  // namespace cohort

int main(int argc, char** argv) {
  cohort::ExitOnUncaughtExceptions();
  cohort::ConfigureNccl();
  // At 1 it has cuBLAS round float32 factors to ten bits, whatever a call asks for.
  ::unsetenv("NVIDIA_TF32_OVERRIDE");
  // In the order of --help.
  const std::vector<cohort::CommandEntry> commands = {
      {"init", cohort::DefineInit, "Write a commented job file"},
      {"check", cohort::DefineCheck, "Check a job and all its rows, without loading weights"},
      {"score", cohort::DefineScore, "Try a job's rewards on saved completions"},
      {"train", cohort::DefineTrain, "Run a job on this machine, or resume it"},
      {"eval", cohort::DefineEval, "Score a model or an adapter on a job's held-out rows"},
      {"chat", cohort::DefineChat, "Talk to a trained adapter"},
      {"serve", cohort::DefineServe, "Answer OpenAI's API with a trained adapter"},
      {"export", cohort::DefineExport, "Write an adapter or a merged model, ready to serve"},
      {"bench", cohort::DefineBench, "Time real training steps"},
      {"learner", cohort::DefineLearner, "Serve as a learner rank. Rank 0 takes jobs"},
      {"rollout", cohort::DefineRollout, "Serve as a rollout worker"},
      {"submit", cohort::DefineSubmit, "Queue a job on a learner, and print its id"},
      {"validate", cohort::DefineValidate, "Ask a learner whether it would take a job"},
      {"jobs", cohort::DefineJobs, "List a learner's jobs"},
      {"watch", cohort::DefineWatch, "Follow a job to its end, and exit with its code"},
      {"pause", cohort::DefinePause, "Stop a job at a checkpoint, to go on later"},
      {"resume", cohort::DefineResume, "Queue a paused, failed or cancelled job again"},
      {"cancel", cohort::DefineCancel, "End a job"},
      {"download", cohort::DefineDownload, "Fetch a finished job's adapter"},
      {"delete", cohort::DefineDelete, "Remove a finished job, and if asked its output"},
      {"usage", cohort::DefineUsage, "Show the tokens and GPU time that users have had"},
      {"backup", cohort::DefineBackup, "Copy a running learner's job store"},
      {"doctor", cohort::DefineDoctor, "Check this machine, and predict a job's speed on it"},
      {"completion", cohort::DefineCompletion, "Print a script that completes commands in a shell"},
  };
  const int code = cohort::RunCommandLine(commands, argc, argv, cohort::LibraryVersions);
  // Skips the libraries' static destructors, under which a transfer to a lost worker may still run.
  std::fflush(nullptr);
  std::_Exit(code);
}
