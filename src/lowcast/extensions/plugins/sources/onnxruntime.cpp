// The kernels as custom ops for ONNX Runtime's CPU provider.
#include <onnxruntime_c_api.h>

#include "kernels.h"

using namespace lowcast;

#define RETURN_IF_FAILED(call) \
  if (OrtStatus* status = (call)) return status

namespace {

constexpr uint32_t kApiVersion = 17;  // the first that lends its threads
const OrtApi* api;

OrtStatus* read_input(OrtKernelContext* context, int port, Shape& shape, void** data) {
  const OrtValue* value;
  OrtTensorTypeAndShapeInfo* info;
  size_t rank = 0;
  RETURN_IF_FAILED(api->KernelContext_GetInput(context, port, &value));
  RETURN_IF_FAILED(api->GetTensorTypeAndShape(value, &info));
  OrtStatus* failure = api->GetDimensionsCount(info, &rank);
  if (!failure) failure = api->GetDimensions(info, shape.dims, least<size_t>(rank, kMaxRank));
  api->ReleaseTensorTypeAndShapeInfo(info);
  shape.rank = int(rank);
  return failure ? failure : api->GetTensorMutableData(const_cast<OrtValue*>(value), data);
}

void spread(void* context, void (*task)(void*, size_t), size_t count, void* state) {
  if (OrtStatus* failure = api->KernelContext_ParallelFor(static_cast<OrtKernelContext*>(context), task, count, 0, state)) {
    api->ReleaseStatus(failure);
    for (size_t number = 0; number < count; ++number) task(state, number);
  }
}

template <class Plugin, class Real>
OrtStatus* compute(void*, OrtKernelContext* context) {
  Call<Plugin> call;
  Shape shapes[kMaxPorts];
  void *inputs[kMaxPorts], *outputs[kMaxPorts];
  for (int port = 0; port < Plugin::inputs; ++port) RETURN_IF_FAILED(read_input(context, port, shapes[port], &inputs[port]));
  if (!call.bind(shapes)) return api->CreateStatus(ORT_INVALID_ARGUMENT, call.error);
  for (int port = 0; port < Plugin::outputs; ++port) {
    OrtValue* value;
    RETURN_IF_FAILED(api->KernelContext_GetOutput(context, port, call.outputs[port].dims, call.outputs[port].rank, &value));
    RETURN_IF_FAILED(api->GetTensorMutableData(value, &outputs[port]));
  }
  Cpu cpu{kBestInstructionSet, spread, context};
  Plugin::template run<Real>(cpu, call.sizes, inputs, outputs);
  if (cpu.faulted == kNoFault) return nullptr;
  call.refuse(describe_fault(cpu.faulted), 0, 0, 0);
  return api->CreateStatus(ORT_INVALID_ARGUMENT, call.error);
}

template <class Plugin, class Real>
OrtCustomOp describe() {
  using Op = const OrtCustomOp*;
  OrtCustomOp op{kApiVersion};
  op.GetName = [](Op) { return Plugin::name; };
  op.GetExecutionProviderType = [](Op) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](Op) { return size_t(Plugin::inputs); };
  op.GetOutputTypeCount = [](Op) { return size_t(Plugin::outputs); };
  op.GetInputType = [](Op, size_t port) { return ONNXTensorElementDataType(type_of<Real>(Plugin::ports()[port])); };
  op.GetOutputType = [](Op, size_t port) {
    return ONNXTensorElementDataType(type_of<Real>(Plugin::ports()[Plugin::inputs + port]));
  };
  op.GetInputCharacteristic = op.GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
  op.GetVariadicInputMinArity = op.GetVariadicOutputMinArity = [](Op) { return 1; };
  op.GetVariadicInputHomogeneity = op.GetVariadicOutputHomogeneity = [](Op) { return 0; };
  op.GetStartVersion = [](Op) { return 1; };
  op.GetEndVersion = [](Op) { return INT32_MAX; };
  op.CreateKernelV2 = [](Op self, const OrtApi*, const OrtKernelInfo*, void** kernel) -> OrtStatus* {
    *kernel = const_cast<OrtCustomOp*>(self);  // kernels have no state
    return nullptr;
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) { return compute<Plugin, Real>(kernel, context); };
  op.KernelDestroy = [](void*) {};
  return op;
}

template <class Plugin>
OrtStatus* add(OrtCustomOpDomain* domain) {
  for (int half = 0; half <= Plugin::has_real; ++half) {
    RETURN_IF_FAILED(with_real<Plugin>(half, [&](auto* real) {
      static const OrtCustomOp op = describe<Plugin, std::remove_pointer_t<decltype(real)>>();
      return api->CustomOpDomain_Add(domain, &op);
    }));
  }
  return nullptr;
}

// Sessions hold on to the domain, so it lives as long as the library.
struct Domain {
  OrtCustomOpDomain* ops = nullptr;
  OrtStatus* failure;

  template <class... Each>
  explicit Domain(List<Each...>) : failure(api->CreateCustomOpDomain(kDomain, &ops)) {
    ((failure = failure ? failure : add<Each>(ops)), ...);
  }
};

}  // namespace

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  if (!(api = base->GetApi(kApiVersion))) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "lowcast's plugins need ONNX Runtime 1.17 or later");
  }
  static const Domain domain{Plugins{}};
  if (domain.failure) return api->CreateStatus(ORT_FAIL, api->GetErrorMessage(domain.failure));
  return api->AddCustomOpDomain(options, domain.ops);
}
