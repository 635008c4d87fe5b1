"""glassrt serve"""

from glassrt.errors import GlassError


def serve() -> None:
    """Serve engines over the Open Inference Protocol."""
    raise GlassError("serve is not implemented")
