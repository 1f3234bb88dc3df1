"""Turn a few ONNX nodes into C++ for the CPU and for CUDA. Only this package imports Apache TVM.

`kernels.generate` takes these steps, each of which has a module:

1. `importer` has TVM write each op as loop nests. `definitions` holds those that lowcast writes itself.
2. `lift` restates the nests as the plain values of `loops`.
3. `simplify` computes elements where they are read, and merges loops that walk memory as one.
4. `fuse` finds the stages that can share a tile of data while it is in the cache.
5. `cpu` and `gpu` order the loops for each device, and `printer` writes their statements.
"""
