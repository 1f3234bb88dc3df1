// check.py's interface over the TensorRT wrapper, making the calls that an execution context makes.
#include <vector>

#include "tensorrt.cu"

struct Tensor {
  void* data;
  Index bytes;
  lowcast::Shape shape;
};

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED const char* lowcast_variant(int variant) {
  int count = 0;
  return variant == 0 && !cudaGetDeviceCount(&count) && count ? "TensorRT's calls" : nullptr;
}

template <class Plugin>
const char* enqueue(bool half, Tensor* tensors) {
  IPluginV3* plugin = creator<Plugin>.createPlugin("", nullptr, TensorRTPhase::kBUILD);
  auto* build = static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
  auto* runtime = static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  const int in = Plugin::inputs, out = build->getNbOutputs();
  std::vector<DynamicPluginTensorDesc> profile(in + out);
  std::vector<PluginTensorDesc> described(in + out);
  std::vector<void*> data(in + out);
  for (int port = 0; port < in + out; ++port) {
    Dims dims{tensors[port].shape.rank, {}};
    memcpy(dims.d, tensors[port].shape.dims, sizeof dims.d);
    described[port] = {dims, data_type(Plugin::ports()[port], half), TensorFormat::kLINEAR, 1};
    profile[port] = {described[port], dims, dims, dims};
    if (!build->supportsFormatCombination(port, profile.data(), in, out)) return "a type was refused";
    cudaMalloc(&data[port], tensors[port].bytes);
    cudaMemcpy(data[port], tensors[port].data, tensors[port].bytes, cudaMemcpyHostToDevice);
  }
  void* workspace;
  cudaStream_t stream;
  cudaMalloc(&workspace, build->getWorkspaceSize(profile.data(), in, &profile[in], out));
  cudaStreamCreate(&stream);
  if (runtime->onShapeChange(described.data(), in, &described[in], out)) return "the shapes were refused";
  if (runtime->enqueue(described.data(), &described[in], data.data(), &data[in], workspace, stream)) return "it failed";
  cudaStreamSynchronize(stream);
  for (int port = in; port < in + out; ++port) {
    cudaMemcpy(tensors[port].data, data[port], tensors[port].bytes, cudaMemcpyDeviceToHost);
  }
  ++described[0].dims.nbDims;
  if (!runtime->enqueue(described.data(), &described[in], data.data(), &data[in], workspace, stream)) {
    return "it took an input of the wrong rank";
  }
  const cudaError_t status = cudaGetLastError();
  return status ? cudaGetErrorString(status) : nullptr;
}

template <class... Each>
const char* dispatch(lowcast::List<Each...>, const char* name, bool half, Tensor* tensors) {
  const char* error = "there is no such plugin";
  ((error = strcmp(name, Each::name) ? error : enqueue<Each>(half, tensors)), ...);
  return error;
}

EXPORTED const char* lowcast_run(const char* name, int, int half, Tensor* tensors, int, float*) {
  return dispatch(lowcast::Plugins{}, name, half, tensors);
}
