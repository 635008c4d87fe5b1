"""Serving engines over the Open Inference Protocol, on one machine or on Ray Serve."""

from glassrt.serving.cluster import local_ray

__all__ = ["local_ray"]
