"""Turns an ONNX model into a plan. pipeline.py runs the stages, one folder each."""
