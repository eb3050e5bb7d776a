#include "tests/sim_gpu/machine.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace sim_gpu {
namespace {

std::atomic<cudaError_t> sticky_error = cudaSuccess;

std::vector<std::string> Entries(const std::string& list) {
  std::vector<std::string> entries;
  std::istringstream text(list);
  for (std::string entry; std::getline(text, entry, ',');) entries.push_back(entry);
  return entries;
}

std::vector<Card> ReadCards() {
  std::vector<Card> cards;
  for (const std::string& entry : Entries(Setting("CARDS"))) {
    const double gib = std::stod(entry.substr(entry.find(':') + 1));
    cards.push_back(
        {static_cast<int>(cards.size()), std::stoi(entry), static_cast<int64_t>(gib * (1 << 30))});
  }
  const char* const chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (chosen == nullptr) return cards;
  std::vector<Card> visible;
  std::istringstream numbers(chosen);
  for (size_t number = 0; numbers >> number && number < cards.size(); numbers.ignore()) {
    visible.push_back(cards[number]);
  }
  return visible;
}

void Record(const std::string& what) {
  const std::string line = what.substr(0, what.find('\n')) + "\n";
  std::fprintf(stderr, "simulated GPU: %s", line.c_str());
  std::ofstream(SharedPath("faults"), std::ios::app) << line;
}

}  // namespace

std::string Setting(const char* name) {
  const char* const text = std::getenv((std::string("SIM_GPU_") + name).c_str());
  return text == nullptr ? "" : text;
}

bool SettingMatches(const char* name, const std::string& text) {
  for (const std::string& entry : Entries(Setting(name))) {
    if (text.find(entry) != std::string::npos) return true;
  }
  return false;
}

std::string SharedPath(const std::string& name) { return Setting("FOLDER") + "/" + name; }

std::string BesideLibrary(const std::string& name) {
  Dl_info library;
  ::dladdr(reinterpret_cast<void*>(&BesideLibrary), &library);
  return std::filesystem::path(library.dli_fname).replace_filename(name);
}

bool HasValues() {
  static const bool has_values = Setting("VALUES") != "0";
  return has_values;
}

bool IsLate() {
  static const bool is_late = Setting("LATE") != "0";
  return is_late;
}

const std::vector<Card>& VisibleCards() {
  static const auto* const cards = new std::vector(ReadCards());
  return *cards;
}

int& CurrentDevice() {
  thread_local int device = 0;
  return device;
}

cudaError_t& LastError() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

std::unique_lock<std::recursive_mutex> Lock() {
  return std::unique_lock(Lasting<std::recursive_mutex>());
}

cudaError_t StickyError() { return sticky_error; }
void SpoilContext() { sticky_error = cudaErrorIllegalAddress; }

cudaError_t Misuse(cudaError_t error, const std::string& what) {
  Record(what);
  return LastError() = error;
}

void Fault(const std::string& what) {
  if (StickyError() == cudaSuccess) Record(what);  // Later ones follow from the first.
  SpoilContext();
}

}  // namespace sim_gpu
