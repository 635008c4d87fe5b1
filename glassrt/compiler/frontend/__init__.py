"""ONNX in, core graph out. Opset quirks and shape arithmetic end here."""
