"""Load, type, walk, edit and save ONNX graphs."""
