// What generated kernels need, on the CPU and under nvcc. Written by lowcast.
#pragma once

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define LOWCAST_KERNEL __device__
#define LOWCAST_INLINE static inline __host__ __device__
#else
#define LOWCAST_KERNEL
#define LOWCAST_INLINE static inline
#endif

namespace lowcast {

using Index = int64_t;
constexpr int kMaxRank = 8, kMaxPorts = 32, kMaxSizes = 32;

// ONNX's numbers for element types. Ports of kReal are all float32 or all float16.
enum Type { kReal, kFloat, kUint8, kInt8, kUint16, kInt16, kInt32, kInt64, kBool = 9, kHalf, kDouble, kUint32, kUint64 };

struct Shape {
  int rank;
  Index dims[kMaxRank];

  Index count() const {
    Index product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= dims[axis];
    return product;
  }
};

// In an input's shape, -1 stands for the first size that is given at run time, -2 for the second, and so on.
struct Port {
  Type type;
  Shape shape;
};

template <class Real>
constexpr Type type_of(const Port& port) {
  return port.type != kReal ? port.type : std::is_same<Real, float>::value ? kFloat : kHalf;
}

#ifdef __CUDACC__
using Half = __half;
#else
struct Half {
  uint16_t bits;

  explicit Half(float value) {
    uint32_t word, sign;
    memcpy(&word, &value, 4);
    sign = word >> 16 & 0x8000, word &= 0x7fffffff;
    if (word >= 0x477ff000) {  // 65520 and up
      bits = sign | (word > 0x7f800000 ? 0x7e00 : 0x7c00);
    } else if (word < 0x38800000) {  // subnormal
      bits = sign | uint16_t(nearbyintf(fabsf(value) * 0x1p24f));
    } else {
      bits = sign | (word - 0x38000000 + 0xfff + (word >> 13 & 1)) >> 13;
    }
  }

  operator float() const {
    uint32_t word = uint32_t(bits & 0x7fff) << 13;
    float value;
    memcpy(&value, &word, 4);
    value = word >= 0x0f800000 ? (bits & 0x3ff ? NAN : INFINITY) : value * 0x1p112f;
    return bits & 0x8000 ? -value : value;
  }
};
#endif

template <class T> LOWCAST_INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> LOWCAST_INLINE T most(T a, T b) { return a > b ? a : b; }

// Integer division that cannot trap.
template <class T> LOWCAST_INLINE T quotient(T a, T b) {
  return b == 0 ? T(0) : std::is_signed<T>::value && b == T(-1) ? T(0 - uint64_t(a)) : T(a / b);
}
template <class T> LOWCAST_INLINE T rest(T a, T b) { return b == 0 ? T(0) : T(a - quotient(a, b) * b); }
template <class T> LOWCAST_INLINE bool rounds_up(T a, T b) { return rest(a, b) != 0 && (a > 0) != (b > 0); }
template <class T> LOWCAST_INLINE T floor_quotient(T a, T b) { return quotient(a, b) - rounds_up(a, b); }
template <class T> LOWCAST_INLINE T floor_rest(T a, T b) { return rest(a, b) + (rounds_up(a, b) ? b : 0); }

LOWCAST_INLINE Index wrapped(Index index, Index size) { return index < 0 ? index + size : index; }

// For an index that comes from data. One out of range touches no other memory, and raises the fault.
LOWCAST_INLINE Index checked(Index index, Index size, int* fault) {
  if (index >= 0 && index < size) return index;
  *fault = 1;
  return 0;
}

// For any other index. Only builds for verification pay for the check.
#ifdef LOWCAST_CHECK_BOUNDS
#define LOWCAST_AT(index, size) checked(index, size, fault)
#else
#define LOWCAST_AT(index, size) (index)
#endif

static inline LOWCAST_KERNEL void keep_largest(int32_t& slot, int32_t value) {
#ifdef __CUDACC__
  atomicMax(&slot, value);
#else
  int32_t seen = __atomic_load_n(&slot, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(&slot, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
#endif
}

// Output shapes are written against this interface, so that TensorRT can have them as expressions.
struct Arithmetic {
  using Size = Index;
  Size constant(Index value) { return value; }
  Size add(Size a, Size b) { return a + b; }
  Size subtract(Size a, Size b) { return a - b; }
  Size multiply(Size a, Size b) { return a * b; }
  Size divide(Size a, Size b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }
  Size least(Size a, Size b) { return a < b ? a : b; }
  Size most(Size a, Size b) { return a > b ? a : b; }
  Size less(Size a, Size b) { return a < b; }
  Size equal(Size a, Size b) { return a == b; }
};

// The run-time sizes and output shapes of one call, or why the plugin cannot serve it.
template <class Plugin>
struct Call {
  Index sizes[kMaxSizes];
  Shape outputs[kMaxPorts];
  char error[256];

  bool bind(const Shape* inputs) {
    for (Index& size : sizes) size = -1;
    for (int port = 0; port < Plugin::inputs; ++port) {
      const Shape &wanted = Plugin::ports()[port].shape, &given = inputs[port];
      if (given.rank != wanted.rank) return refuse("input %d has rank %lld, not %lld", port, given.rank, wanted.rank);
      for (int axis = 0; axis < wanted.rank; ++axis) {
        Index size = wanted.dims[axis];
        if (size < 0) size = sizes[~size] = sizes[~size] < 0 ? given.dims[axis] : sizes[~size];
        if (size != given.dims[axis]) return refuse("input %d has an axis of %lld, not %lld", port, given.dims[axis], size);
      }
    }
    Arithmetic math;
    Index dims[kMaxPorts][kMaxRank];
    Plugin::output_shapes(math, sizes, dims);
    bool possible = Plugin::accepts(math, sizes);
    for (int port = 0; port < Plugin::outputs; ++port) {
      outputs[port].rank = Plugin::ports()[Plugin::inputs + port].shape.rank;
      for (int axis = 0; axis < outputs[port].rank; ++axis) possible &= (outputs[port].dims[axis] = dims[port][axis]) >= 0;
    }
    return possible || refuse("its ops do not fit inputs of these sizes", 0, 0, 0);
  }

  bool refuse(const char* why, int port, long long given, long long wanted) {
    int length = snprintf(error, 128, "%.100s cannot run: ", Plugin::name);
    snprintf(error + length, 128, why, port, given, wanted);
    return false;
  }
};

// Calls `visit` with each type that the plugin's kReal ports can take.
template <class Plugin, class Visit>
auto with_real(bool half, Visit visit) {
  if constexpr (Plugin::has_real) {
    if (half) return visit(static_cast<Half*>(nullptr));
  }
  return visit(static_cast<float*>(nullptr));
}

#ifdef __CUDACC__

template <class Kernel>
__global__ void over_elements(Index count, Index columns, Kernel kernel) {
  for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += Index(gridDim.x) * blockDim.x) {
    const Index row = count <= UINT32_MAX ? uint32_t(at) / uint32_t(columns) : at / columns;  // 32 bits divide faster
    kernel(row, at - row * columns, at - row * columns + 1);
  }
}

// Without a workspace it launches nothing, and only counts the bytes that one needs.
struct Device {
  char* workspace = nullptr;
  cudaStream_t stream = nullptr;
  size_t bytes = 256;  // the first hold the fault

  int* fault() { return reinterpret_cast<int*>(workspace); }

  template <class T>
  T* scratch(Index count) {
    const size_t start = bytes;
    bytes += (count * sizeof(T) + 256) / 256 * 256;
    return workspace ? reinterpret_cast<T*>(workspace + start) : nullptr;
  }

  template <class Kernel>
  void launch(Index rows, Index columns, Index, Kernel kernel) {
    if (!workspace || rows <= 0 || columns <= 0) return;
    const Index blocks = (rows * columns + 255) / 256;
    over_elements<<<blocks < 1 << 20 ? blocks : 1 << 20, 256, 0, stream>>>(rows * columns, columns, kernel);
  }
};

#else

struct Device {
  // Runs task(state, 0) to task(state, count - 1) on the host's threads, if it lends any.
  void (*spread)(void* pool, void (*task)(void*, size_t), size_t count, void* state) = nullptr;
  void* pool = nullptr;
  void** blocks = nullptr;
  int faulted = 0;
  bool exhausted = false;

  ~Device() {
    while (void** block = blocks) blocks = static_cast<void**>(*block), free(block);
  }

  int* fault() { return &faulted; }

  template <class T>
  T* scratch(Index count) {
    void** block = static_cast<void**>(malloc(64 + count * sizeof(T)));
    if (!block) return exhausted = true, nullptr;
    *block = blocks, blocks = block;
    return reinterpret_cast<T*>(reinterpret_cast<char*>(block) + 64);
  }

  // `cost` is about how many steps one element takes.
  template <class Kernel>
  void launch(Index rows, Index columns, Index cost, Kernel kernel) {
    if (exhausted || rows <= 0 || columns <= 0) return;
    const Index count = rows * columns, worthwhile = count * cost / 32768;
    struct Work {
      Kernel kernel;
      Index count, columns, tasks;
    } work{kernel, count, columns, spread ? most<Index>(1, least<Index>(least<Index>(worthwhile, count), 64)) : 1};
    auto task = [](void* state, size_t number) {
      const Work work = *static_cast<Work*>(state);
      Index at = work.count * number / work.tasks, left = work.count * (number + 1) / work.tasks - at;
      for (Index row = at / work.columns, begin = at % work.columns; left > 0; ++row, begin = 0) {
        const Index end = least(work.columns, begin + left);
        work.kernel(row, begin, end);
        left -= end - begin;
      }
    };
    work.tasks > 1 ? spread(pool, task, work.tasks, &work) : task(&work, 0);
  }

  const char* error() const { return exhausted ? "out of memory" : faulted ? "an index is out of range" : nullptr; }
};

#endif

// Where a result is built up before it is stored: the output itself, unless that has a narrower type.
template <class T, class Stored>
T* working_copy(Device& device, Stored* output, Index count) {
  if constexpr (std::is_same<T, Stored>::value) return output;
  else return device.scratch<T>(count);
}

template <class... Plugins>
struct List {};

}  // namespace lowcast
