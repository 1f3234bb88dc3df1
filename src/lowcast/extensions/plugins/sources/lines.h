// Algorithms that one thread runs over a whole line of a tensor. A line is a function from a position to its element.
// Written by lowcast.
#pragma once

#include "runtime.h"

namespace lowcast {

// A whole number that is larger the earlier an element comes in TopK's order. NaN counts as the largest value.
template <bool largest, class T>
static inline LOWCAST_KERNEL auto rank_of(T value) {
  if constexpr (std::is_floating_point<T>::value) {
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    const Bits magnitude = bits_as<Bits>(value) & Bits(std::make_unsigned_t<Bits>(-1) >> 1);
    const Bits negative = -Bits(value < 0);
    return rank_of<largest>(Bits((magnitude ^ negative) - negative));
  } else {
    return largest ? value : T(~value);
  }
}

// For a few elements: the best so far stay in registers, each as its rank above its position, and a newcomer sinks
// through them without a branch.
template <int k, bool largest, class Values, class Positions>
static inline LOWCAST_KERNEL void top_by_insertion(Index length, Values values, Positions positions) {
  int64_t best[k];
  for (int64_t& each : best) each = INT64_MIN;
  auto insert = [&](Index at) {
    int64_t key = int64_t(rank_of<largest>(values(at))) * (int64_t(1) << 31) + (INT32_MAX - at);
    for (int64_t& each : best) {
      const int64_t lower = least(each, key);
      each = most(each, key);
      key = lower;
    }
  };
  // Later in the line few elements get in, so a vectorised test passes over whole blocks.
  constexpr int kBlock = 32;
  Index at = 0;
  for (; at < least<Index>(length, kBlock * k); ++at) insert(at);
  for (; at + kBlock <= length; at += kBlock) {
    using Rank = decltype(rank_of<largest>(values(at)));
    const Rank worst = Rank(best[k - 1] >> 31);
    int better = 0;
    for (int lane = 0; lane < kBlock; ++lane) better += rank_of<largest>(values(at + lane)) > worst;
    for (int lane = 0; better && lane < kBlock; ++lane) {
      if (rank_of<largest>(values(at + lane)) > worst) insert(at + lane);
    }
  }
  for (; at < length; ++at) insert(at);
  for (int place = 0; place < k; ++place) positions(place) = INT32_MAX - (best[place] & INT32_MAX);
}

// For any number: the result is a heap with the worst at its root, and is sorted at the end.
template <bool largest, class Values, class Positions>
static inline LOWCAST_KERNEL void top_by_heap(Index k, Index length, Values values, Positions positions) {
  auto is_worse = [&](Index a, Index b) {
    const auto first = rank_of<largest>(values(a)), second = rank_of<largest>(values(b));
    return bool((first < second) | ((first == second) & (a > b)));
  };
  auto sink = [&](Index item, Index place, Index size) {
    for (Index child = 2 * place + 1; child < size; child = 2 * place + 1) {
      if (child + 1 < size) child += is_worse(positions(child + 1), positions(child));
      if (!is_worse(positions(child), item)) break;
      positions(place) = positions(child);
      place = child;
    }
    positions(place) = item;
  };
  for (Index place = k - 1; place >= 0; --place) sink(place, place, k);
  auto worst = rank_of<largest>(values(positions(0)));
  for (Index at = k; at < length; ++at) {
    if (rank_of<largest>(values(at)) <= worst) continue;
    sink(at, 0, k);
    worst = rank_of<largest>(values(positions(0)));
  }
  for (Index size = k - 1; size > 0; --size) {
    const Index item = positions(size);
    positions(size) = positions(0);
    sink(item, 0, size);
  }
}

// Writes the positions of the k largest or smallest values, the best first. Of equal ones the earlier comes first.
template <Index k, bool largest, class Values, class Positions>
static inline LOWCAST_KERNEL void top_k(Index length, Values values, Positions positions) {
  if constexpr (k > 0 && k <= 16 && sizeof(values(0)) <= 4) {
    if (length <= INT32_MAX) return top_by_insertion<k, largest>(length, values, positions);
  }
  if constexpr (k > 0) top_by_heap<largest>(k, length, values, positions);
}

// Gaussian elimination with partial pivoting, of a matrix that is given row after row.
template <int size, class Values>
static inline LOWCAST_KERNEL double determinant(Values values) {
  double matrix[size][size], result = 1;
  for (int at = 0; at < size * size; ++at) matrix[at / size][at % size] = values(at);
  for (int step = 0; step < size; ++step) {
    int pivot = step;
    for (int row = step + 1; row < size; ++row) {
      if (fabs(matrix[row][step]) > fabs(matrix[pivot][step])) pivot = row;
    }
    if (matrix[pivot][step] == 0) return 0;
    result *= pivot == step ? matrix[pivot][step] : -matrix[pivot][step];
    for (int column = step; column < size; ++column) {
      const double displaced = matrix[step][column];
      matrix[step][column] = matrix[pivot][column];
      matrix[pivot][column] = displaced;
    }
    for (int row = step + 1; row < size; ++row) {
      const double factor = matrix[row][step] / matrix[step][step];
      for (int column = step + 1; column < size; ++column) matrix[row][column] -= factor * matrix[step][column];
    }
  }
  return result;
}

}  // namespace lowcast
