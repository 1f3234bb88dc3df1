// Runs kernels on the CPU: shares their tiles among the host's threads, in the best instruction set that the CPU has.
// Written by lowcast.
#pragma once

#include "runtime.h"

// The turns of the loop that follows are independent, so the compiler may run them as the lanes of a vector.
#define LOWCAST_VECTORISE _Pragma("omp simd")

#if defined(__x86_64__) && !defined(LOWCAST_CHECK_BOUNDS)
#define LOWCAST_HAS_WIDER_SETS
#endif

namespace lowcast {

// Each kernel is compiled once for each of these, so that a library runs on CPUs older than the one that built it.
enum InstructionSet { kBaseline, kAvx2, kAvx512 };

static InstructionSet best_instruction_set() {
#ifdef LOWCAST_HAS_WIDER_SETS
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? kAvx512 : kAvx2;
#else
  return kBaseline;
#endif
}

static const InstructionSet kBestInstructionSet = best_instruction_set();

// `flatten` inlines the kernel and all that it calls, which compiles them for the function's own instruction set.
// The kernel is taken by value, since the compiler can then tell that no store changes what it has captured.
template <class Kernel>
__attribute__((flatten)) void in_baseline(const Kernel kernel, Index first, Index last) { kernel(first, last); }

#ifdef LOWCAST_HAS_WIDER_SETS
template <class Kernel>
__attribute__((flatten, target("avx2,fma"))) void in_avx2(const Kernel kernel, Index first, Index last) {
  kernel(first, last);
}

template <class Kernel>
__attribute__((flatten, target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq"))) void in_avx512(
    const Kernel kernel, Index first, Index last) {
  kernel(first, last);
}
#endif

// Continues `reduce_in_lanes` from element `at`, with the running totals folded into half as many lanes.
template <class Combine, int lanes, class T, class Element>
LOWCAST_INLINE T fold_lanes(const T (&totals)[lanes], Index at, Index count, Element element) {
  if constexpr (lanes == 1) {
    return totals[0];
  } else {
    constexpr int kHalf = lanes / 2;
    T folded[kHalf];
    LOWCAST_VECTORISE
    for (int lane = 0; lane < kHalf; ++lane) folded[lane] = Combine::of(totals[lane], totals[lane + kHalf]);
    if (count - at >= kHalf) {
      LOWCAST_VECTORISE
      for (int lane = 0; lane < kHalf; ++lane) folded[lane] = Combine::of(folded[lane], T(element(at + lane)));
      at += kHalf;
    }
    return fold_lanes<Combine>(folded, at, count, element);
  }
}

// Combines element(0) to element(count - 1), with a running total in each lane. `neutral` must change no total.
template <class Combine, int lanes, class T, class Element>
LOWCAST_INLINE T reduce_in_lanes(T neutral, Index count, Element element) {
  T totals[lanes];
  LOWCAST_VECTORISE
  for (int lane = 0; lane < lanes; ++lane) totals[lane] = neutral;
  const Index whole = count / lanes * lanes;
  for (Index at = 0; at < whole; at += lanes) {
    LOWCAST_VECTORISE
    for (int lane = 0; lane < lanes; ++lane) totals[lane] = Combine::of(totals[lane], T(element(at + lane)));
  }
  return fold_lanes<Combine>(totals, whole, count, element);
}

// Memory that lasts as long as this object. If there is none, the pointer is null and the fault is raised.
class Scratch {
 public:
  explicit Scratch(int* fault) : fault_(fault) {}
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    while (void** block = blocks_) {
      blocks_ = static_cast<void**>(*block);
      free(block);
    }
  }

  template <class T>
  T* take(Index count) {
    constexpr size_t kCacheLine = 64;
    void** block = static_cast<void**>(malloc(2 * kCacheLine + count * sizeof(T)));
    if (!block) {
      *fault_ = kOutOfMemory;
      failed = true;
      return nullptr;
    }
    *block = blocks_;
    blocks_ = block;
    return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block + 1) + kCacheLine) / kCacheLine * kCacheLine);
  }

  bool failed = false;

 private:
  int* fault_;
  void** blocks_ = nullptr;  // a list, linked through the first word of each
};

struct Cpu {
  InstructionSet instructions = kBestInstructionSet;
  // Runs task(state, 0) to task(state, count - 1) on the host's threads, if it lends any.
  void (*spread)(void* pool, void (*task)(void*, size_t), size_t count, void* state) = nullptr;
  void* pool = nullptr;
  int faulted = kNoFault;
  Scratch memory{&faulted};

  int* fault() { return &faulted; }

  template <class T>
  T* scratch(Index count) { return memory.take<T>(count); }

  // Calls kernel(first, last) on ranges that cover the tiles. `steps` is about the work of them all.
  template <class Kernel>
  void launch(Index tiles, Index steps, Kernel kernel) {
    if (memory.failed || tiles <= 0) return;
    constexpr Index kStepsWorthATask = 1 << 16, kMostTasks = 64;
    const Index tasks = spread ? least(least(steps / kStepsWorthATask, tiles), kMostTasks) : 1;
    struct Work {
      Kernel kernel;
      InstructionSet instructions;
      Index tiles, tasks;
    } work{kernel, instructions, tiles, most<Index>(tasks, 1)};
    auto task = [](void* state, size_t number) {
      const Work& work = *static_cast<Work*>(state);
      const Index first = work.tiles * Index(number) / work.tasks, last = work.tiles * Index(number + 1) / work.tasks;
#ifdef LOWCAST_HAS_WIDER_SETS
      if (work.instructions == kAvx512) return in_avx512(work.kernel, first, last);
      if (work.instructions == kAvx2) return in_avx2(work.kernel, first, last);
#endif
      in_baseline(work.kernel, first, last);
    };
    if (work.tasks > 1) spread(pool, task, work.tasks, &work);
    else task(&work, 0);
  }
};

}  // namespace lowcast
