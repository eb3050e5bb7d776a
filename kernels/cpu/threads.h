#pragma once

namespace cohort::kernels::cpu {

// Ends the OpenMP threads that have worked for the calling one. OpenMP counts even idle ones, and
// once a process has more than CPUs, all sleep between ops. Waking them takes as long as an op of a
// decode step, so a process that generates keeps no others.
void ReleaseThreads();

}  // namespace cohort::kernels::cpu
