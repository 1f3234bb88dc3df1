"""Rewrite matrix ops into plain ONNX that computes as a compute type does, for the emulator to run."""
