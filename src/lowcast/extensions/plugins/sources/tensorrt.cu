// The kernels as TensorRT plugins (IPluginV3), each with version "1" and no namespace.
#include <NvInferRuntime.h>

#if NV_TENSORRT_MAJOR < 10
#error "These plugins need TensorRT 10 or later, which brought IPluginV3."
#endif

#include <new>

#include "kernels.h"

using namespace nvinfer1;
using lowcast::Index;

namespace {

ILoggerFinder* logger_finder;

int32_t fail(const char* message) {
  ILogger* logger = logger_finder ? logger_finder->findLogger() : nullptr;
  logger ? logger->log(ILogger::Severity::kERROR, message) : void(fprintf(stderr, "%s\n", message));
  return -1;
}

DataType data_type(const lowcast::Port& port, bool half) {
  switch (port.type) {
    case lowcast::kReal: return half ? DataType::kHALF : DataType::kFLOAT;
    case lowcast::kHalf: return DataType::kHALF;
    case lowcast::kInt32: return DataType::kINT32;
    case lowcast::kInt64: return DataType::kINT64;
    default: return DataType::kFLOAT;  // lowcast writes no plugin here with a type that TensorRT's plugins cannot take
  }
}

lowcast::Shape shape_of(const Dims& dims) {
  lowcast::Shape shape{dims.nbDims, {}};
  for (int axis = 0; axis < dims.nbDims; ++axis) shape.dims[axis] = dims.d[axis];
  return shape;
}

struct Expressions {
  using Size = const IDimensionExpr*;
  IExprBuilder& builder;

  Size constant(Index value) { return builder.constant(value); }
  Size add(Size a, Size b) { return builder.operation(DimensionOperation::kSUM, *a, *b); }
  Size subtract(Size a, Size b) { return builder.operation(DimensionOperation::kSUB, *a, *b); }
  Size multiply(Size a, Size b) { return builder.operation(DimensionOperation::kPROD, *a, *b); }
  Size divide(Size a, Size b) { return builder.operation(DimensionOperation::kFLOOR_DIV, *a, *b); }
  Size least(Size a, Size b) { return builder.operation(DimensionOperation::kMIN, *a, *b); }
  Size most(Size a, Size b) { return builder.operation(DimensionOperation::kMAX, *a, *b); }
  Size less(Size a, Size b) { return builder.operation(DimensionOperation::kLESS, *a, *b); }
  Size equal(Size a, Size b) { return builder.operation(DimensionOperation::kEQUAL, *a, *b); }
};

const PluginFieldCollection kNoFields{};

template <class Plugin>
class Wrapper final : public IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime {
 public:
  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override { return new (std::nothrow) Wrapper; }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &kNoFields; }
  const char* getPluginName() const noexcept override { return Plugin::name; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return Plugin::outputs; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType* inputs, int32_t count) const noexcept override {
    if (count != Plugin::inputs) return fail("A lowcast plugin was given the wrong number of inputs.");
    for (int port = 0; port < Plugin::outputs; ++port) {
      outputs[port] = data_type(Plugin::ports()[count + port], inputs[first_real()] == DataType::kHALF);
    }
    return 0;
  }

  bool supportsFormatCombination(int32_t port, const DynamicPluginTensorDesc* ports, int32_t, int32_t) noexcept override {
    const bool half = port >= first_real() && ports[first_real()].desc.type == DataType::kHALF;
    return ports[port].desc.format == TensorFormat::kLINEAR && ports[port].desc.type == data_type(Plugin::ports()[port], half);
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs, int32_t,
                          IExprBuilder& builder) noexcept override {
    if (count != Plugin::inputs) return fail("A lowcast plugin was given the wrong number of inputs.");
    Expressions math{builder};
    Expressions::Size sizes[lowcast::kMaxSizes], dims[lowcast::kMaxPorts][lowcast::kMaxRank];
    for (int port = 0; port < count; ++port) {
      const lowcast::Shape& wanted = Plugin::ports()[port].shape;
      if (inputs[port].nbDims != wanted.rank) return fail("A lowcast plugin was given an input of the wrong rank.");
      for (int axis = 0; axis < wanted.rank; ++axis) {
        if (wanted.dims[axis] < 0) sizes[~wanted.dims[axis]] = inputs[port].d[axis];
      }
    }
    Plugin::output_shapes(math, sizes, dims);
    for (int port = 0; port < Plugin::outputs; ++port) {
      outputs[port].nbDims = Plugin::ports()[count + port].shape.rank;
      for (int axis = 0; axis < outputs[port].nbDims; ++axis) outputs[port].d[axis] = dims[port][axis];
    }
    return 0;
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*, int32_t) noexcept override {
    return 0;
  }

  // For the largest sizes of the profile.
  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    Index sizes[lowcast::kMaxSizes] = {};
    void* nowhere[lowcast::kMaxPorts] = {};
    for (int port = 0; port < Plugin::inputs; ++port) {
      const lowcast::Shape& wanted = Plugin::ports()[port].shape;
      for (int axis = 0; axis < wanted.rank; ++axis) {
        const Index size = wanted.dims[axis];
        if (size < 0 && inputs[port].max.d[axis] > sizes[~size]) sizes[~size] = inputs[port].max.d[axis];
      }
    }
    lowcast::Gpu counter;
    run(counter, inputs[first_real()].desc.type, sizes, nowhere, nowhere);
    return counter.bytes;
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t, const PluginTensorDesc*, int32_t) noexcept override {
    lowcast::Call<Plugin> call;
    return bind(call, inputs);
  }

  int32_t enqueue(const PluginTensorDesc* described, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    lowcast::Call<Plugin> call;
    if (bind(call, described)) return -1;
    if (!workspace) return fail("A lowcast plugin was given no workspace.");
    lowcast::Gpu device{static_cast<char*>(workspace), stream};
    run(device, described[first_real()].type, call.sizes, inputs, outputs);
    const cudaError_t status = cudaGetLastError();
    return status == cudaSuccess ? 0 : fail(cudaGetErrorString(status));
  }

 private:
  static int first_real() {
    for (int port = 0; port < Plugin::inputs; ++port) {
      if (Plugin::ports()[port].type == lowcast::kReal) return port;
    }
    return 0;
  }

  static int32_t bind(lowcast::Call<Plugin>& call, const PluginTensorDesc* inputs) {
    lowcast::Shape shapes[lowcast::kMaxPorts];
    for (int port = 0; port < Plugin::inputs; ++port) shapes[port] = shape_of(inputs[port].dims);
    return call.bind(shapes) ? 0 : fail(call.error);
  }

  static void run(lowcast::Gpu& device, DataType real, const Index* sizes, const void* const* in, void* const* out) {
    lowcast::with_real<Plugin>(real == DataType::kHALF, [&](auto* type) {
      Plugin::template run<std::remove_pointer_t<decltype(type)>>(device, sizes, in, out);
    });
  }
};

template <class Plugin>
struct Creator final : IPluginCreatorV3One {
  IPluginV3* createPlugin(const char*, const PluginFieldCollection*, TensorRTPhase) noexcept override {
    return new (std::nothrow) Wrapper<Plugin>;
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return &kNoFields; }
  const char* getPluginName() const noexcept override { return Plugin::name; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
};

template <class Plugin>
Creator<Plugin> creator;

template <class... Each>
IPluginCreatorInterface* const* creators(lowcast::List<Each...>, int32_t& count) {
  static IPluginCreatorInterface* const all[] = {&creator<Each>...};
  count = sizeof...(Each);
  return all;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void setLoggerFinder(ILoggerFinder* finder) { logger_finder = finder; }

extern "C" __attribute__((visibility("default"))) IPluginCreatorInterface* const* getCreators(int32_t& count) {
  return creators(lowcast::Plugins{}, count);
}
