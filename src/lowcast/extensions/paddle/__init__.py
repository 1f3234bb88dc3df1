"""Paddle models: exported to float32 ONNX by paddle2onnx, and measured against what Paddle itself computes."""
