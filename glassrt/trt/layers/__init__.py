"""TensorRT's layers. Each writes itself as ONNX nodes, from which the importer infers its shapes.

`adding` has the network's `add_` methods, `base` and `tensors` what all layers share, and the other
modules a family of layers each. Only `writer`, `inference`, `export` and `model_parts` import onnx.
"""
