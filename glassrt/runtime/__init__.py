"""Loads and runs plans. Nothing here imports the compiler, Triton or ONNX."""
