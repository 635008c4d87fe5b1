"""TensorRT's well-known plugins, as ordinary operators. They match by op type, in any domain."""

from glassrt.compiler.frontend.ops.tensorrt import (  # noqa: F401
    assertion,
    detection,
    quantization,
    renamed,
    retired,
    sampling,
)
from glassrt.compiler.frontend.registry import ANY_DOMAIN, CONVERTERS


def built_in_op_types() -> list[str]:
    return sorted(name for domain, name in CONVERTERS if domain == ANY_DOMAIN)
