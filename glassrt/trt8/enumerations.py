"""The enumerations that have more members in release 8. The shared ones keep their numbers."""

from typing import Any

from glassrt import trt
from glassrt.trt.enums import Enum


def _extended(shared: Any, members: str) -> Any:
    names = [*shared.__members__, *members.split()]
    return Enum(shared.__name__, names, module=__name__)  # type: ignore[call-arg]


BuilderFlag = _extended(trt.BuilderFlag, "STRICT_TYPES ENABLE_TACTIC_HEURISTIC")
LayerType = _extended(trt.LayerType, "FULLY_CONNECTED")
PreviewFeature = _extended(
    trt.PreviewFeature, "FASTER_DYNAMIC_SHAPES_0805 DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805"
)
ResizeMode = trt.InterpolationMode


class SliceMode:
    """The older name of SampleMode."""

    STRICT_BOUNDS, WRAP, CLAMP, FILL, REFLECT = trt.SampleMode
    DEFAULT = STRICT_BOUNDS
