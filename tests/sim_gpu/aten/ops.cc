// ATen's ops on CUDA tensors. Each runs its real CUDA host code, which checks the arguments,
// allocates the results, and may copy or call cuBLAS. If it also launches one of LibTorch's
// kernels, which have no source here, the op's CPU twin is queued over the same memory.

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/nonzero.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "tests/sim_gpu/aten/op_effort.h"
#include "tests/sim_gpu/aten/twins.h"
#include "tests/sim_gpu/cuda/memory.h"
#include "tests/sim_gpu/queue.h"

namespace sim_gpu {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// What a kernel keeps of an argument. For device memory that is its address, but no ownership.
IValue Freeze(const IValue& value, std::optional<c10::DeviceIndex>& device) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  return MapTensors(value, [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      Tensor copy = tensor.clone();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
      return copy;
    }
    if (!device) device = tensor.device().index();
    return at::for_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes())
        .strides(tensor.strides())
        .options(at::TensorOptions(tensor.scalar_type()))
        .target_device(c10::Device(c10::kCPU))
        .make_tensor();
  });
}

// A random op's values depend only on its generator's seed and position, as on a card.
uint64_t SeedOf(const IValue& argument) {
  const at::Generator generator =
      argument.isGenerator() ? argument.toGenerator() : at::cuda::detail::getDefaultCUDAGenerator();
  return generator.current_seed() * 1000003 + generator.get_offset();
}

// A block holds NaN when it is handed out, and as soon as its stream may use it for something else.
void PoisonBlock(const c10::CachingDeviceAllocator::TraceEntry& entry) {
  if (entry.action_ != entry.ALLOC && entry.action_ != entry.FREE_COMPLETED) return;
  const auto stream = static_cast<cudaStream_t>(entry.stream_);
  const auto lock = Lock();
  // Only graphs use a pool's block again.
  if (entry.mempool_ != c10::MempoolId_t{} && StreamOf(stream).capture == nullptr) return;
  EnqueuePoison(stream, reinterpret_cast<void*>(entry.addr_),
                std::min(entry.size_, kMostPoisonedBytes), entry.action_ == entry.FREE_COMPLETED);
}

void WatchAllocator() {
  static std::atomic<bool> is_watching = false;
  if (is_watching || !c10::cuda::CUDACachingAllocator::get()->initialized() ||
      is_watching.exchange(true))
    return;
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(PoisonBlock);
}

class Interceptor : public c10::OperatorKernel {
 public:
  explicit Interceptor(const c10::OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        twin_(TwinOf(op.operator_name().name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (HasValues()) WatchAllocator();
    const c10::FunctionSchema& schema = op.schema();
    const Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    OpScope scope;
    real_.callBoxed(op, keys, stack);
    if (!scope.needs_twin()) return;
    scope.DropWork();
    if (CountsEffort()) {
      const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
      const auto lock = Lock();
      AddOpEffort(stream, schema, arguments, torch::jit::last(*stack, schema.returns().size()));
    }
    if (!HasValues()) return;

    const c10::InferenceMode plain_tensors;
    OpCall call = {op};
    std::optional<c10::DeviceIndex> device;
    for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
      call.results.push_back(Freeze(*result, device));
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      call.arguments.push_back(Freeze(arguments[i], device));
      if (schema.arguments()[i].name() == "generator") call.seed = {i, SeedOf(arguments[i])};
    }
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device.value_or(-1));
    const auto lock = Lock();
    Enqueue(stream, Kernel::Named(c10::toString(op.operator_name())), [call, twin = twin_] {
      const c10::InferenceMode plain_tensors;
      twin(call);
    });
  }

 private:
  const c10::SafeKernelFunction real_;
  const Twin twin_;
};

// The size of its result depends on values, so the host waits, as on a card.
class Nonzero : public c10::OperatorKernel {
 public:
  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    const Tensor x = torch::jit::pop(*stack).toTensor();
    stack->push_back(at::nonzero(x.cpu()).to(x.device()));
  }
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

__attribute__((constructor)) void InterceptOps() {
  using Key = c10::DispatchKey;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard no_warning_of_overrides(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    // Any other op only calls ops of these kinds.
    if (!op->hasKernelForDispatchKey(Key::CUDA) &&
        !op->hasKernelForDispatchKey(Key::CompositeExplicitAutograd) &&
        !op->hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional)) {
      continue;
    }
    c10::KernelFunction kernel = c10::KernelFunction::makeFromBoxedKernel(
        c10::toString(name) == "aten::nonzero" && HasValues()
            ? c10::BoxedKernel::makeFromFunctor(std::make_unique<Nonzero>())
            : c10::BoxedKernel::makeFromFunctor(std::make_unique<Interceptor>(*op)));
    registrations->push_back(
        dispatcher.registerImpl(name, Key::CUDA, std::move(kernel), {}, nullptr, "sim_gpu"));
  }
}

}  // namespace
}  // namespace sim_gpu
