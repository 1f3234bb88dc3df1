"""Generate kernels for a node or a small group, verify them, and wrap them for TensorRT and ONNX Runtime."""
