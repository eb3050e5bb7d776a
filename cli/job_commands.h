#pragma once

#include "cli/command.h"

// The clients of the job API.
namespace cohort {

void DefineSubmit(Command& command);
void DefineValidate(Command& command);
void DefineJobs(Command& command);
void DefineWatch(Command& command);
void DefinePause(Command& command);
void DefineResume(Command& command);
void DefineCancel(Command& command);
void DefineDownload(Command& command);
void DefineDelete(Command& command);
void DefineUsage(Command& command);
void DefineBackup(Command& command);

}  // namespace cohort
