"""Stands where `tensorrt.plugin` would, to say what to use instead."""

raise ImportError(
    "tensorrt.plugin is not supported: write the operator as a GlassRT plugin (`glassrt plugin`)"
)
