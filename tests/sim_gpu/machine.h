#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>
#include <vector>

// Simulated GPUs: a preloaded library that takes the place of CUDA and its libraries.
// docs/simulated-gpu.md has the settings, and says what it can and cannot show.

// Defines a call that succeeds and has nothing to do, whatever its arguments.
#define SIM_GPU_IGNORES(name)                     \
  extern "C" int Ignored_##name() __asm__(#name); \
  int Ignored_##name() { return 0; }

namespace sim_gpu {

// The variable SIM_GPU_<name>, or empty.
std::string Setting(const char* name);
// Whether `text` holds any entry of that variable's list.
bool SettingMatches(const char* name, const std::string& text);
// A file in the folder that all of a run's processes share.
std::string SharedPath(const std::string& name);
// A file of the simulation's own build.
std::string BesideLibrary(const std::string& name);

// Without values, device memory cannot be touched and no work is done.
bool HasValues();
// Whether a stream's work runs as late as the waits allow, and not at once.
bool IsLate();

struct Card {
  int number = 0;      // On the machine, whatever CUDA_VISIBLE_DEVICES says.
  int capability = 0;  // As in 86.
  int64_t bytes = 0;
};

const std::vector<Card>& VisibleCards();
int& CurrentDevice();
cudaError_t& LastError();

// One lock guards all state, and is held while work runs.
std::unique_lock<std::recursive_mutex> Lock();

// Once set, every later call fails with it, as after an illegal address in a kernel.
cudaError_t StickyError();
void SpoilContext();

// These two fail the test. A misuse is a call that CUDA would refuse: it returns `error`.
cudaError_t Misuse(cudaError_t error, const std::string& what);
// A fault happens on the card, and spoils the context.
void Fault(const std::string& what);

// State that outlives the static destructors, under which other threads still call CUDA.
template <typename T>
T& Lasting() {
  static T* const value = new T;
  return *value;
}

}  // namespace sim_gpu
