"""Reads the configuration of NVIDIA's tensorrt_plugin_generator."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from glassrt.plan.options import shape_parts
from glassrt.plugins.attributes import KINDS, REQUIRED, Attribute
from glassrt.plugins.formats import Format
from glassrt.support.errors import ModelError, PluginError, notice
from glassrt.support.text_files import read_text
from glassrt.tools.skeleton.outline import Outline, identifier

_UNSET = "need_user_to_specify"
_CHANNELS_LAST = ("hwc", "hwc8", "hwc16", "dhwc", "dhwc8")


def outlines_in_yaml(path: Path) -> list[Outline]:
    try:
        text = read_text(path, PluginError)
        # All as text: YAML would take the shape 0x10 for a number, and the name "on" for true.
        entries = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise PluginError(f"{path} is not YAML: {error}") from None
    if not isinstance(entries, dict) or not entries:
        raise PluginError(f"{path} must have an entry for each op type")
    outlines = []
    for op_type, entry in entries.items():
        try:
            outlines.append(_outline(op_type, entry, text))
        except KeyError as error:
            raise PluginError(f"{path}: {op_type} has no {error}") from None
        except (AttributeError, TypeError, ValueError, ModelError, PluginError) as error:
            raise PluginError(f"{path}: {op_type} is malformed: {error}") from None
    return outlines


def _outline(op_type: str, entry: Any, text: str) -> Outline:
    if _UNSET in repr(entry):
        raise ValueError(f"it still has a {_UNSET}")
    attributes = {name: _attribute(name, x) for name, x in (entry.get("attributes") or {}).items()}
    outline = Outline(op_type, {}, {}, [], attributes)
    dynamic: set[int] = set()
    for side, patterns in (("inputs", outline.inputs), ("outputs", outline.outputs)):
        for key, tensor in entry[side].items():
            sizes = _sizes(tensor["shape"])
            axes = {axis for axis, size in enumerate(sizes) if size < 0}
            if side == "inputs":
                dynamic |= axes
            # The file has no formulas, so dynamic sizes on one axis are taken to be equal.
            dims = [
                str(size) if size >= 0 else _name(axis, dynamic) for axis, size in enumerate(sizes)
            ]
            name = identifier(
                _commented_name(key, text), [*outline.inputs, *outline.outputs, *attributes]
            )
            patterns[name] = ", ".join(dims)
            outline.guessed |= bool(axes)
    if not outline.outputs:
        raise ValueError("it has no outputs")
    count = len(outline.inputs) + len(outline.outputs)
    combinations = entry["support_format_combination"]
    for combination in [combinations] if isinstance(combinations, str) else combinations:
        outline.formats.append(_format(op_type, combination, count, outline))
    outline.formats = list(dict.fromkeys(outline.formats))
    if not outline.formats:
        raise ValueError("it has no format combinations")
    return outline


def _sizes(shape: Any) -> list[int]:
    """YAML itself reads [1, 3, 8] as a list."""
    if shape == "":
        raise ValueError("a shape is empty; write it like -1x3x8, or scalar")
    return [int(size) for size in (shape if isinstance(shape, list) else shape_parts(shape))]


def _name(axis: int, dynamic: set[int]) -> str:
    if not dynamic:
        return "1"
    axis = axis if axis in dynamic else min(dynamic)
    return f"D{axis}" if axis else "N"


def _commented_name(key: str, text: str) -> str:
    """The generator numbers its tensors, and people put the real name in a comment."""
    comments = set(
        re.findall(rf"^\s*{re.escape(key)}\s*:[ \t]*#[ \t]*(\w+)[ \t]*$", text, re.MULTILINE)
    )
    is_unique = len(comments) == 1 and text.count(f"{key}:") == 1
    return comments.pop() if is_unique else key.removeprefix("tpg_")


def _format(op_type: str, combination: str, count: int, outline: Outline) -> Format:
    entries = []
    patterns = [*outline.inputs.values(), *outline.outputs.values()]
    parts = combination.lower().split("+")
    if len(parts) != count:
        raise ValueError(f"{combination!r} has {len(parts)} entries, for {count} tensors")
    for part, pattern in zip(parts, patterns):
        dtype, _, layout = part.strip().partition(":")
        is_image = str(pattern).count(",") >= 2
        ours = "channels_last" if layout in _CHANNELS_LAST and is_image else "linear"
        if layout not in ("", "linear", "hwc", "dhwc"):
            notice(
                f"{op_type}: GlassRT has no {layout.upper()} layout, "
                f"so that is written as {ours}, with no padding"
            )
        entries.append(f"{dtype}:{ours}")
    return Format.parse("+".join(entries), count)


def _attribute(name: str, entry: Any) -> tuple[str, Any]:
    found = re.fullmatch(r"(float|int|char)\d*(\[\d*\])?", entry["datatype"].strip().lower())
    if found is None:
        raise ValueError(f'the attribute "{name}" has the unknown datatype {entry["datatype"]}')
    kind = "str" if found[1] == "char" else found[1] + ("s" if found[2] else "")
    if "default_value" not in entry:
        return kind, REQUIRED
    default = entry["default_value"]
    if kind != "str":
        items = default if isinstance(default, list) else re.findall(r"[^\s,{}\[\]]+", default)
        numbers = [KINDS[found[1]](item) for item in items]
        default = numbers if found[2] or len(numbers) != 1 else numbers[0]
    return kind, Attribute(KINDS[kind]).convert(name, default)
