"""ONNX to loop nests with Apache TVM, and those to C++ for both the CPU and CUDA. Only this imports TVM."""
