// What every generated kernel needs, on the CPU and under nvcc: types, shapes, and arithmetic that cannot trap.
// Written by lowcast.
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

// The same bits as another type.
template <class To, class From>
LOWCAST_INLINE To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

#ifdef __CUDACC__
using Half = __half;
#else
// Conversions compute every case and then choose, so that loops over them vectorise.
struct Half {
  uint16_t bits;

  Half() = default;

  explicit Half(float value) {
    const int32_t magnitude = bits_as<int32_t>(value) & 0x7fffffff;
    const int32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding 0.5 rounds to a multiple of 2^-24, which is the step of the subnormals.
    const int32_t subnormal = bits_as<int32_t>(fabsf(value) + 0.5f) - 0x3f000000;
    int32_t rounded = magnitude < 0x38800000 ? subnormal : normal;
    rounded = magnitude >= 0x477ff000 ? 0x7c00 : rounded;  // 65520 and up
    rounded = magnitude > 0x7f800000 ? 0x7e00 : rounded;   // NaN
    bits = uint16_t(rounded | (bits_as<int32_t>(value) >> 16 & 0x8000));
  }

  operator float() const {
    const int32_t word = bits, magnitude = word & 0x7fff;
    int32_t wide = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    wide = magnitude < 0x400 ? bits_as<int32_t>(float(magnitude) * 0x1p-24f) : wide;
    return bits_as<float>(uint32_t(wide) | uint32_t(word & 0x8000) << 16);
  }
};
#endif

template <class T> LOWCAST_INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> LOWCAST_INLINE T most(T a, T b) { return a > b ? a : b; }

// One of two results that are equal unless one is a NaN. Joining their bits keeps a NaN, and needs no branch.
template <class T> LOWCAST_INLINE T either(T a, T b) {
  if constexpr (std::is_same<T, float>::value) return bits_as<float>(bits_as<uint32_t>(a) | bits_as<uint32_t>(b));
  else return a != a ? a : b;
}

// `least` and `most` keep only their second operand's NaN. For a model's values, a NaN on either side is the result.
template <class T> LOWCAST_INLINE T minimum(T a, T b) { return either(least(a, b), least(b, a)); }
template <class T> LOWCAST_INLINE T maximum(T a, T b) { return either(most(a, b), most(b, a)); }

// Integer division that cannot trap.
template <class T> LOWCAST_INLINE T quotient(T a, T b) {
  return b == 0 ? T(0) : std::is_signed<T>::value && b == T(-1) ? T(0 - uint64_t(a)) : T(a / b);
}
template <class T> LOWCAST_INLINE T rest(T a, T b) { return b == 0 ? T(0) : T(a - quotient(a, b) * b); }
template <class T> LOWCAST_INLINE bool rounds_up(T a, T b) { return rest(a, b) != 0 && (a > 0) != (b > 0); }
template <class T> LOWCAST_INLINE T floor_quotient(T a, T b) { return quotient(a, b) - rounds_up(a, b); }
template <class T> LOWCAST_INLINE T floor_rest(T a, T b) { return rest(a, b) + (rounds_up(a, b) ? b : 0); }

LOWCAST_INLINE Index wrapped(Index index, Index size) { return index < 0 ? index + size : index; }

// Splits the last coordinate off a flat position. Dividing is several times faster in 32 bits.
LOWCAST_INLINE Index take_last(Index& position, Index extent) {
  const Index others = (position | extent) >> 32 ? position / extent : uint32_t(position) / uint32_t(extent);
  const Index last = position - others * extent;
  position = others;
  return last;
}

// The ways in which a reduction can combine its elements in any order.
struct Sum { template <class T> LOWCAST_INLINE T of(T a, T b) { return T(a + b); } };
struct Product { template <class T> LOWCAST_INLINE T of(T a, T b) { return T(a * b); } };
struct Least { template <class T> LOWCAST_INLINE T of(T a, T b) { return minimum(a, b); } };
struct Most { template <class T> LOWCAST_INLINE T of(T a, T b) { return maximum(a, b); } };

enum Fault { kNoFault, kOutOfRange, kOutOfMemory };

inline const char* describe_fault(int fault) {
  if (fault == kNoFault) return nullptr;
  return fault == kOutOfRange ? "an index is out of range" : "out of memory";
}

// For an index that comes from data. One out of range touches no other memory, and raises the fault.
LOWCAST_INLINE Index checked(Index index, Index size, int* fault) {
  if (uint64_t(index) < uint64_t(size)) return index;
  *fault = kOutOfRange;
  return 0;
}

// For any other index. Only builds for verification pay for the check.
#ifdef LOWCAST_CHECK_BOUNDS
#define LOWCAST_AT(index, size) checked(index, size, fault)
#else
#define LOWCAST_AT(index, size) (index)
#endif

// An atomic maximum.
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

// Where a result is built up before it is stored: the output itself, unless that has a narrower type.
template <class T, class Device, class Stored>
T* working_copy(Device& device, Stored* output, Index count) {
  if constexpr (std::is_same<T, Stored>::value) return output;
  else return device.template scratch<T>(count);
}

template <class... Plugins>
struct List {};

}  // namespace lowcast
