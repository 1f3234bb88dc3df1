// The functions of the kernels' headers, over arrays.
#include "elementary.h"
#include "lines.h"

using namespace lowcast;

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define OVER_ARRAYS(name, From, To, formula) \
  EXPORTED void over_##name(Index count, const From* x, To* y) { for (Index i = 0; i < count; ++i) y[i] = formula(x[i]); }

OVER_ARRAYS(exp, float, float, elementary::exp)
OVER_ARRAYS(expm1, float, float, elementary::expm1)
OVER_ARRAYS(log, float, float, elementary::log)
OVER_ARRAYS(log1p, float, float, elementary::log1p)
OVER_ARRAYS(tanh, float, float, elementary::tanh)
OVER_ARRAYS(erf, float, float, elementary::erf)
OVER_ARRAYS(sigmoid, float, float, elementary::sigmoid)
OVER_ARRAYS(narrow, float, Half, Half)
OVER_ARRAYS(widen, Half, float, float)

#define TOP(name, T, k, largest)                                                                        \
  EXPORTED void over_##name(Index count, const T* x, Index* y) {                                        \
    top_k<k, largest>(count, [&](Index at) { return x[at]; }, [&](Index at) -> Index& { return y[at]; }); \
  }

TOP(top_5_float32, float, 5, true)
TOP(top_40_float32, float, 40, true)
TOP(bottom_5_float32, float, 5, false)
TOP(bottom_5_uint32, uint32_t, 5, false)
TOP(top_5_int64, int64_t, 5, true)
TOP(bottom_40_float64, double, 40, false)
