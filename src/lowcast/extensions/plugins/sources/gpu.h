// Runs kernels on a GPU, in blocks of threads. Without nvcc the same code is simulated on the CPU, one thread after
// another, which verifies its indexing and its reductions on a machine that has no GPU.
// Written by lowcast.
#pragma once

#include "runtime.h"

// A block's code is a series of steps that each of its threads takes, with a barrier between them.
#ifdef __CUDACC__
#define LOWCAST_EACH_THREAD(thread) if (const int thread = threadIdx.x; true)
#define LOWCAST_BARRIER() __syncthreads()
#define LOWCAST_SHARED __shared__
#else
#define LOWCAST_EACH_THREAD(thread) for (int thread = 0; thread < kThreads; ++thread)
#define LOWCAST_BARRIER()
#define LOWCAST_SHARED
#endif

namespace lowcast {

constexpr int kThreads = 256;  // in a block
constexpr int kPack = 4;       // elements that a thread moves at once

template <class T>
struct alignas(kPack * sizeof(T)) Pack {
  T lanes[kPack];
};

template <class T>
LOWCAST_INLINE bool holds_a_pack(const T* address) { return reinterpret_cast<uintptr_t>(address) % sizeof(Pack<T>) == 0; }

// One vector load, where the address allows it.
template <class T>
LOWCAST_INLINE Pack<T> load_pack(const T* first) {
  if (holds_a_pack(first)) return *reinterpret_cast<const Pack<T>*>(first);
  Pack<T> pack;
  for (int lane = 0; lane < kPack; ++lane) pack.lanes[lane] = first[lane];
  return pack;
}

template <class T>
LOWCAST_INLINE void store_pack(T* first, const Pack<T>& pack) {
  if (holds_a_pack(first)) *reinterpret_cast<Pack<T>*>(first) = pack;
  else for (int lane = 0; lane < kPack; ++lane) first[lane] = pack.lanes[lane];
}

// A block in which neighbouring threads take neighbouring positions.
template <class Kernel>
struct MapBlock {
  Index count;
  Kernel kernel;

  LOWCAST_KERNEL void operator()(Index block) const {
    LOWCAST_EACH_THREAD(thread) {
      if (block * kThreads + thread < count) kernel(block * kThreads + thread);
    }
  }
};

// A block in which a team of `width` neighbouring threads shares each reduction. Each takes every width-th element,
// so that their loads coalesce, and then they combine their totals in a tree.
template <class Combine, class T, class Partial, class Finish>
struct ReduceBlock {
  Index count;
  int width;  // a power of 2
  Partial partial;
  Finish finish;

  LOWCAST_KERNEL void operator()(Index block) const {
    LOWCAST_SHARED T totals[kThreads];
    const Index first = block * (kThreads / width);
    LOWCAST_EACH_THREAD(thread) {
      const Index position = first + thread / width;
      totals[thread] = position < count ? partial(position, thread % width, width) : T();
    }
    for (int gap = width / 2; gap > 0; gap /= 2) {
      LOWCAST_BARRIER();
      LOWCAST_EACH_THREAD(thread) {
        if (thread % width < gap) totals[thread] = Combine::of(totals[thread], totals[thread + gap]);
      }
    }
    LOWCAST_EACH_THREAD(thread) {
      const Index position = first + thread / width;
      if (thread % width == 0 && position < count) finish(position, totals[thread]);
    }
  }
};

#ifdef __CUDACC__
template <class Block>
__global__ void run_blocks(Index blocks, Block block) {
  for (Index number = blockIdx.x; number < blocks; number += gridDim.x) {
    block(number);
    __syncthreads();  // the next turn reuses shared memory
  }
}
#else
using cudaStream_t = void*;
#endif

// Without a workspace it launches nothing, and only counts the bytes that one needs.
struct Gpu {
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

  // Calls kernel(position) for each position below `count`.
  template <class Kernel>
  void launch(Index count, Kernel kernel) {
    run((count + kThreads - 1) / kThreads, MapBlock<Kernel>{count, kernel});
  }

  // Runs `count` reductions of `length` elements. partial(position, first, step) reduces one thread's share of them,
  // and finish(position, total) stores the result. `contiguous` says whether the elements lie side by side.
  template <class Combine, class T, class Partial, class Finish>
  void reduce(Index count, Index length, bool contiguous, Partial partial, Finish finish) {
    constexpr Index kThreadsThatFillAGpu = 1 << 15, kLeastShare = 4;
    // Where the elements lie apart, one thread for each result coalesces best, if that makes enough threads.
    int width = 1;
    while (width < kThreads && width * kLeastShare < length && (contiguous || count * width < kThreadsThatFillAGpu)) width *= 2;
    const Index teams = kThreads / width;
    run((count + teams - 1) / teams, ReduceBlock<Combine, T, Partial, Finish>{count, width, partial, finish});
  }

  template <class Block>
  void run(Index blocks, Block block) {
    if (!workspace || blocks <= 0) return;
#ifdef __CUDACC__
    run_blocks<<<least<Index>(blocks, 1 << 20), kThreads, 0, stream>>>(blocks, block);
#else
    for (Index number = 0; number < blocks; ++number) block(number);
#endif
  }
};

}  // namespace lowcast
