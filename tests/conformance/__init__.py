"""ONNX's node tests. `python -m tests.conformance --help` says how to run them."""
