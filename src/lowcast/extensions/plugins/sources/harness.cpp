// The kernels behind one C function, for check.py. Each build can run them in one or more variants:
//   with nvcc -x cu              on the GPU
//   with LOWCAST_CHECK_BOUNDS    on the CPU and on a simulated GPU, with every access checked
//   otherwise                    as they ship, in each instruction set that this CPU has
#include <time.h>

#include "kernels.h"

using namespace lowcast;

struct Tensor {
  void* data;
  Index bytes;
  Shape shape;
};

namespace {

#if defined(__CUDACC__)

const char* variant_name(int variant) {
  int devices = 0;
  return variant == 0 && !cudaGetDeviceCount(&devices) && devices ? "the GPU" : nullptr;
}

// The time is the mean of the repeats, launches included.
template <class Plugin, class Real>
const char* execute(int, const Index* sizes, Tensor* tensors, int repeats, float* milliseconds) {
  void* data[2 * kMaxPorts] = {};
  Gpu counter, device;
  Plugin::template run<Real>(counter, sizes, data, data + Plugin::inputs);
  if (cudaError_t status = cudaMalloc(&device.workspace, counter.bytes)) return cudaGetErrorString(status);
  cudaMemset(device.workspace, 0, sizeof(int));
  for (int port = 0; port < Plugin::inputs + Plugin::outputs; ++port) {
    if (cudaError_t status = cudaMalloc(&data[port], tensors[port].bytes + 1)) return cudaGetErrorString(status);
    cudaMemcpy(data[port], tensors[port].data, tensors[port].bytes, cudaMemcpyHostToDevice);
  }
  cudaEvent_t start, stop;
  cudaEventCreate(&start), cudaEventCreate(&stop);
  for (int repeat = 0; repeat <= repeats; ++repeat) {
    Gpu fresh = device;
    Plugin::template run<Real>(fresh, sizes, data, data + Plugin::inputs);
    if (!repeat) cudaEventRecord(start);
  }
  cudaEventRecord(stop), cudaEventSynchronize(stop), cudaEventElapsedTime(milliseconds, start, stop);
  cudaEventDestroy(start), cudaEventDestroy(stop);
  int fault = 0;
  cudaMemcpy(&fault, device.fault(), sizeof fault, cudaMemcpyDeviceToHost), cudaFree(device.workspace);
  for (int port = 0; port < Plugin::inputs + Plugin::outputs; ++port) {
    if (port >= Plugin::inputs) cudaMemcpy(tensors[port].data, data[port], tensors[port].bytes, cudaMemcpyDeviceToHost);
    cudaFree(data[port]);
  }
  if (cudaError_t status = cudaGetLastError()) return cudaGetErrorString(status);
  if (repeats) *milliseconds /= repeats;
  return describe_fault(fault);
}

#elif defined(LOWCAST_CHECK_BOUNDS)

const char* variant_name(int variant) {
  const char* names[] = {"the CPU", "a simulated GPU"};
  return variant < 2 ? names[variant] : nullptr;
}

template <class Plugin, class Real>
const char* execute(int variant, const Index* sizes, Tensor* tensors, int, float*) {
  void* data[2 * kMaxPorts];
  for (int port = 0; port < Plugin::inputs + Plugin::outputs; ++port) data[port] = tensors[port].data;
  Cpu cpu;
  if (variant == 0) {
    Plugin::template run<Real>(cpu, sizes, data, data + Plugin::inputs);
    return describe_fault(cpu.faulted);
  }
  Gpu counter;
  Plugin::template run<Real>(counter, sizes, data, data + Plugin::inputs);
  Gpu gpu{cpu.scratch<char>(counter.bytes)};
  if (!gpu.workspace) return describe_fault(kOutOfMemory);
  *gpu.fault() = kNoFault;
  Plugin::template run<Real>(gpu, sizes, data, data + Plugin::inputs);
  return describe_fault(*gpu.fault());
}

#else

const char* variant_name(int variant) {
  const char* names[] = {"the CPU's baseline instructions", "AVX2", "AVX-512"};
  return variant <= kBestInstructionSet ? names[variant] : nullptr;
}

double thread_milliseconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// Stands for a thread pool, so that the work is split as it will be in one.
void one_by_one(void*, void (*task)(void*, size_t), size_t count, void* state) {
  for (size_t number = 0; number < count; ++number) task(state, number);
}

// The time is that of the fastest run.
template <class Plugin, class Real>
const char* execute(int variant, const Index* sizes, Tensor* tensors, int repeats, float* milliseconds) {
  void* data[2 * kMaxPorts];
  for (int port = 0; port < Plugin::inputs + Plugin::outputs; ++port) data[port] = tensors[port].data;
  *milliseconds = INFINITY;
  for (int repeat = 0; repeat <= repeats; ++repeat) {
    const double start = thread_milliseconds();
    Cpu cpu{InstructionSet(variant), one_by_one};
    Plugin::template run<Real>(cpu, sizes, data, data + Plugin::inputs);
    if (cpu.faulted) return describe_fault(cpu.faulted);
    *milliseconds = least<float>(*milliseconds, thread_milliseconds() - start);
  }
  return nullptr;
}

#endif

template <class Plugin>
const char* run(int variant, bool half, Tensor* tensors, int repeats, float* milliseconds) {
  static Call<Plugin> call;
  Shape shapes[kMaxPorts];
  for (int port = 0; port < Plugin::inputs; ++port) shapes[port] = tensors[port].shape;
  if (!call.bind(shapes)) return call.error;
  for (int port = 0; port < Plugin::outputs; ++port) {
    const Shape &made = call.outputs[port], &wanted = tensors[Plugin::inputs + port].shape;
    if (made.rank != wanted.rank || memcmp(made.dims, wanted.dims, made.rank * sizeof(Index))) {
      return "an output has the wrong shape";
    }
  }
  return with_real<Plugin>(half, [&](auto* real) {
    return execute<Plugin, std::remove_pointer_t<decltype(real)>>(variant, call.sizes, tensors, repeats, milliseconds);
  });
}

template <class... Each, class... Arguments>
const char* dispatch(List<Each...>, const char* name, Arguments... arguments) {
  const char* error = "there is no such plugin";
  ((error = strcmp(name, Each::name) ? error : run<Each>(arguments...)), ...);
  return error;
}

}  // namespace

// `tensors` are the inputs and then the outputs. `repeats` more runs are timed. Returns an error, or null.
extern "C" __attribute__((visibility("default"))) const char* lowcast_run(
    const char* name, int variant, int half, Tensor* tensors, int repeats, float* milliseconds) {
  return dispatch(Plugins{}, name, variant, half != 0, tensors, repeats, milliseconds);
}

// The name of a variant, or null after the last. The last is the fastest.
extern "C" __attribute__((visibility("default"))) const char* lowcast_variant(int variant) { return variant_name(variant); }
