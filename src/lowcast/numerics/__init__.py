"""Number formats and error measures. Knows nothing of ONNX."""
