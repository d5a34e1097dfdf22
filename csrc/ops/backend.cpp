#include "ops/backend.h"

#include <random>

#include "ops/errors.h"
#include "plan/planner.h"
#include "runtime/kernel_cache.h"

namespace singe {
namespace {

Kernel& kernel_of(const Launch& launch, int architecture) {
  const std::array<uint64_t, 2> head = {
      reinterpret_cast<uintptr_t>(launch.program),
      uint64_t(architecture) << 16 | launch.resident_blocks << 1 | launch.wide_index | uint64_t(singe_knobs[0] << 16 | singe_knobs[1] | singe_knobs[2] << 4 | singe_knobs[3] << 8 | singe_knobs[4] << 12) << 32};
  thread_local std::string identity;
  identity.assign(reinterpret_cast<const char*>(head.data()), sizeof head).append(launch.variant);
  return Kernel::find(identity);
}

class CudaBackend final : public Backend {
  Target target(c10::Device device) const override {
    const Gpu& gpu = gpu_at(device.index());
    return {gpu.architecture, gpu.multiprocessors, gpu.l2_bytes};
  }

  void run(Launch& launch, const Problem&, c10::Device device) override {
    const Gpu& gpu = gpu_at(device.index());
    Kernel& kernel = kernel_of(launch, gpu.architecture);
    if (!kernel.is_loaded()) kernel.load(gpu, kernel_source(launch), kernel_name(launch));
    const c10::DataPtr workspace = attach_workspace(launch, device);
    void* stream = c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device).native_handle();
    const Grid grid = {unsigned(launch.blocks), unsigned(kThreads), unsigned(launch.shared_bytes)};
    launch_kernel(gpu, kernel.handle(), grid, stream, launch.parameters.data());
  }
};

thread_local Backend* meta_backend = nullptr;
std::atomic<Backend*> cpu_backend = nullptr;

}  // namespace

void Backend::solve(Problem problem, c10::Device device) {
  std::vector<Launch> launches;
  plan(problem, target(device), launches);
  for (Launch& launch : launches) run(launch, problem, device);
}

void set_meta_backend(Backend* backend) { meta_backend = backend; }
void set_cpu_backend(Backend* backend) { cpu_backend = backend; }

Backend* backend_for(c10::Device device) {
  static CudaBackend& cuda = *new CudaBackend;
  // A ROCm build of torch calls its devices CUDA too.
  if (device.is_cuda() && SINGE_CUDA_MAJOR > 0) return &cuda;
  return device.is_meta() ? meta_backend : device.is_cpu() ? cpu_backend.load() : nullptr;
}

Tensor allocate(const Shape& shape, ScalarType dtype, c10::Device device) {
  if (!device.is_cuda()) {
    return at::empty_strided_symint(shape.sizes, shape.strides, at::dtype(dtype).device(device));
  }
  // Past the dispatcher, as ATen's own kernels do: it is faster, and deterministic mode does not
  // fill memory that is about to be written.
  const c10::DeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      c10::asIntArrayRefUnchecked(shape.sizes), c10::asIntArrayRefUnchecked(shape.strides),
      c10::GetAllocator(at::kCUDA), c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
}

uintptr_t address_of(const Tensor& tensor) {
  const uintptr_t base = tensor.is_meta() ? 0 : reinterpret_cast<uintptr_t>(tensor.storage().data());
  return base + tensor.storage_offset() * tensor.element_size();
}

View view_of(const Tensor& tensor, int rank) {
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  const int64_t element = tensor.element_size(), stored = tensor.storage().nbytes();
  View view;
  view.address = address_of(tensor);
  view.end = view.address - tensor.storage_offset() * element + stored;
  int64_t last = 0;
  for (int dim = sizes.size(); dim-- > 0;) {
    view.strides.push_back(sizes[dim] == 1 ? 0 : strides[dim]);
    last += (sizes[dim] - 1) * strides[dim];
  }
  while (view.strides.size() < rank) view.strides.push_back(0);
  // Either would end in a fault on the GPU, which no later call recovers from.
  SINGE_REQUIRE(tensor.numel() == 0 || view.address + (last + 1) * element <= view.end,
                "a tensor of shape ", sizes, " lies outside its storage of ", stored,
                " bytes, which may have been freed");
  SINGE_REQUIRE(view.address % element == 0, "expected data aligned to its element size of ", element,
                " bytes, but it is off by ", view.address % element);
  return view;
}

Operand operand_of(const Tensor& tensor, DType dtype, int rank) {
  Operand operand(dtype);
  operand.view = view_of(tensor, rank);
  return operand;
}

Problem problem_over(const Program& program, c10::IntArrayRef sizes) {
  Problem problem = {&program, {}, {}};
  for (int dim = sizes.size(); dim-- > 0;) problem.dims.push_back({sizes[dim]});
  problem.operands.reserve(program.inputs.size() + program.outputs.size());
  return problem;
}

void build_kernel(const Launch& launch, int architecture) {
  kernel_of(launch, architecture).build(kernel_source(launch), architecture);
}

c10::DataPtr attach_workspace(Launch& launch, c10::Device device) {
  if (launch.workspace_bytes == 0) return {};
  thread_local std::mt19937_64 tags(std::random_device{}());
  const c10::DeviceGuard guard(device);
  c10::DataPtr workspace = c10::GetAllocator(device.type())->allocate(launch.workspace_bytes);
  // One bit is set, since a wiped counter is zero.
  const Rendezvous rendezvous = {workspace.get(), (tags() | (kMaxSplits + 1)) & ~uint64_t(kMaxSplits)};
  std::memcpy(&launch.parameters[launch.rendezvous_offset], &rendezvous, sizeof rendezvous);
  return workspace;
}

}  // namespace singe
