"""Serving engines over the Open Inference Protocol, on Ray Serve."""

from glassrt.serving.cluster import local_ray

__all__ = ["local_ray"]
