// The kernels behind one C function, for check.py. Compiles for the CPU, or with `nvcc -x cu` for the GPU.
#include "kernels.h"

using namespace lowcast;

struct Tensor {
  void* data;
  Index bytes;
  Shape shape;
};

namespace {

#ifdef __CUDACC__

template <class Plugin, class Real>
const char* execute(const Index* sizes, Tensor* tensors, int repeats, float* milliseconds) {
  void* data[2 * kMaxPorts] = {};
  Device counter, device;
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
    Device fresh = device;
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
  return fault ? "an index is out of range" : nullptr;
}

#else

template <class Plugin, class Real>
const char* execute(const Index* sizes, Tensor* tensors, int, float*) {
  void* data[2 * kMaxPorts];
  for (int port = 0; port < Plugin::inputs + Plugin::outputs; ++port) data[port] = tensors[port].data;
  Device device;
  Plugin::template run<Real>(device, sizes, data, data + Plugin::inputs);
  return device.error();
}

#endif

template <class Plugin>
const char* run(bool half, Tensor* tensors, int repeats, float* milliseconds) {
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
    return execute<Plugin, std::remove_pointer_t<decltype(real)>>(call.sizes, tensors, repeats, milliseconds);
  });
}

template <class... Each, class... Arguments>
const char* dispatch(List<Each...>, const char* name, Arguments... arguments) {
  const char* error = "there is no such plugin";
  ((error = strcmp(name, Each::name) ? error : run<Each>(arguments...)), ...);
  return error;
}

}  // namespace

// `tensors` are the inputs and then the outputs. On the GPU, `repeats` more runs are timed. Returns an error, or null.
extern "C" __attribute__((visibility("default"))) const char* lowcast_run(
    const char* name, int half, Tensor* tensors, int repeats, float* milliseconds) {
  return dispatch(Plugins{}, name, half != 0, tensors, repeats, milliseconds);
}

extern "C" __attribute__((visibility("default"))) int lowcast_has_device() {
  int count = 1;
#ifdef __CUDACC__
  if (cudaGetDeviceCount(&count)) count = 0;
#endif
  return count > 0;
}
