// The CUDA kernels' own source, compiled for the CPU and found by name.

#include "tests/sim_gpu/emulator/kernels.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <fstream>
#include <typeinfo>

#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/emulator/hardware.h"
#include "tests/sim_gpu/machine.h"
// The kernels need the above.
#include "kernels/cuda/all_kernels.cuh"

namespace sim_gpu {
namespace {

namespace cuda = cohort::kernels::cuda;

// The kernels are not exported, so the build lists this library's symbols beside it.
void* FindFunction(const std::string& name) {
  static const auto* const functions = [] {
    auto* const found = new std::map<std::string, void*>;
    Dl_info library;
    ::dladdr(reinterpret_cast<void*>(&Emulate), &library);
    std::ifstream symbols(BesideLibrary("symbols"));
    size_t offset = 0;
    for (std::string kind, symbol; symbols >> std::hex >> offset >> kind >> symbol;) {
      (*found)[Demangle(symbol.c_str())] = static_cast<char*>(library.dli_fbase) + offset;
    }
    return found;
  }();
  const auto function = functions->find(name);
  return function == functions->end() ? nullptr : function->second;
}

// Any word of the argument that is an address in use must be the device's.
template <typename Call>
void CheckAddresses(Call call, const std::string& name) {
#if __has_builtin(__builtin_clear_padding)
  __builtin_clear_padding(&call);
#endif
  constexpr uintptr_t kLowestAddress = uintptr_t{1} << 44, kHostPage = 4096;
  char* words[sizeof(Call) / 8];
  std::memcpy(words, &call, sizeof(words));
  for (char* word : words) {
    const auto address = reinterpret_cast<uintptr_t>(word);
    if (address < kLowestAddress || DeviceOf(word) == CurrentDevice() || IsPinned(word)) continue;
    if (unsigned char state; ::mincore(word - address % kHostPage, 1, &state) == 0)
      RequireOnDevice(word, name);
  }
}

// Empty unless the kernel takes a Call.
template <typename Call>
std::function<void()> EmulateWith(cudaStream_t stream, const Kernel& kernel, Geometry shape,
                                  const void* argument) {
  static const auto* const parameters = new std::string("(" + Demangle(typeid(Call).name()) + ")");
  if (!kernel.name.ends_with(*parameters)) return nullptr;
  const auto function = reinterpret_cast<void (*)(Call)>(FindFunction(kernel.name));
  if (function == nullptr) return nullptr;
  const Call call = *static_cast<const Call*>(argument);
  CheckAddresses(call, kernel.name);
  AddKernelEffort(stream, kernel.name, call);
  return [=] {
    cuda::Launch(function, {shape.x, shape.y, shape.z}, shape.threads, shape.shared_bytes, nullptr,
                 call);
  };
}

}  // namespace

// Makes the compiler instantiate every kernel that Cohort can launch.
void UseEveryKernel(const cuda::KernelCall& call) { cuda::RunAny(call, nullptr); }

std::function<void()> Emulate(cudaStream_t stream, const Kernel& kernel, Geometry geometry,
                              const void* argument) {
  std::function<void()> compute;
  [&]<typename... Calls>(const std::variant<Calls...>*) {
    ((compute = EmulateWith<Calls>(stream, kernel, geometry, argument)) || ...);
  }(static_cast<const cuda::KernelCall*>(nullptr));
  if (!compute) Fault("not simulated: no source for " + kernel.name);
  return compute;
}

}  // namespace sim_gpu
