"""TensorRT's layers. Each writes itself as ONNX nodes, from which the importer infers its shapes.

`adding` has the network's `add_` methods, `base` and `tensors` what all layers share, and
most other modules a family of layers each. `writer` and `inference` find shapes, and `export`, with
`bodies`, `subgraphs` and `model_parts`, makes the model. Those are imported only when needed.
"""
