"""Errors, files, progress and bisection, which know nothing of ONNX."""
