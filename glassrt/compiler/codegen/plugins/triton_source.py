"""Gathers a Triton kernel, and all that it uses, into one module that stands on its own.

The compiler and the emulator take that text, in other processes too. Each line of it can be traced
to the line that its author wrote.
"""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import types
from typing import Any

from glassrt.support.errors import PluginError

Origins = list[tuple[int, str, int]]


def python_function(kernel: Any) -> types.FunctionType:
    function = getattr(kernel, "fn", None)
    if not isinstance(function, types.FunctionType):
        raise PluginError(
            f"Triton(...) takes a function with only @triton.jit on it, not {kernel!r:.80}"
        )
    return function


def module_source(kernel: Any) -> tuple[str, Origins]:
    """The kernel is the module's last function."""
    module = _Module()
    module.add_function(python_function(kernel).__name__, kernel)
    text = "\n".join(
        dict.fromkeys(["import triton", "import triton.language as tl", *module.header])
    )
    origins: Origins = []
    for source, file, line in module.functions:
        text += "\n\n\n@triton.jit\n"
        origins.append((text.count("\n") + 1, file, line))
        text += source.rstrip()
    return text + "\n", origins


def plain_constant(value: Any) -> Any:
    """A tl.constexpr argument, as data that an engine file can hold."""
    import triton.language as tl

    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, tl.dtype):
        return {"triton_type": value.name}
    if isinstance(value, list | tuple):
        return [plain_constant(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if getattr(value, "shape", None) == ():
        return value.item()
    if hasattr(value, "__index__"):
        return value.__index__()  # a size that is not fixed says so here
    raise PluginError(f"a tl.constexpr must be a number, text, None or a type, not {value!r:.80}")


class _Module:
    def __init__(self) -> None:
        self.header: list[str] = []
        self.functions: list[tuple[str, str, int]] = []
        self._named: dict[str, Any] = {}

    def add_function(self, name: str, jitted: Any) -> None:
        self._named[name] = jitted
        function = python_function(jitted)
        source, line = _text_from_def(jitted)
        source = re.sub(r"def\s+\w+", f"def {name}", source, count=1)
        visible = function.__globals__ | _enclosed(function)
        tree = ast.parse(source)
        for used in dict.fromkeys(n.id for n in ast.walk(tree) if isinstance(n, ast.Name)):
            if used not in visible or used in function.__code__.co_varnames:
                continue
            item = visible[used]
            if not isinstance(item, types.ModuleType) or _is_standard(item.__name__):
                self._add(used, item)
                continue
            # What comes from the author's other modules is copied in.
            for member in set(re.findall(rf"\b{used}\.(\w+)", source)) & vars(item).keys():
                source = re.sub(rf"\b{used}\.{member}\b", f"{used}_{member}", source)
                self._add(f"{used}_{member}", vars(item)[member])
        self.functions.append((source, function.__code__.co_filename, line))

    def _add(self, name: str, item: Any) -> None:
        import triton.language as tl

        if name in self._named:
            if self._named[name] is not item and repr(self._named[name]) != repr(item):
                raise PluginError(f'the Triton functions of a kernel use "{name}" for two things')
            return
        self._named[name] = item
        inner = getattr(item, "fn", item)
        if isinstance(item, types.ModuleType):
            parent, _, leaf = item.__name__.rpartition(".")
            self.header.append((f"from {parent} " if parent else "") + f"import {leaf} as {name}")
        elif isinstance(item, tl.constexpr):
            self.header.append(f"{name} = tl.constexpr({_literal(plain_constant(item))})")
        elif callable(inner) and _is_standard(getattr(inner, "__module__", "")):
            self.header.append(f"from {inner.__module__} import {inner.__name__} as {name}")
        elif isinstance(inner, types.FunctionType) and inner is not item:
            self.add_function(name, item)
        elif callable(item):
            raise PluginError(f'a Triton kernel calls "{name}", which has no @triton.jit')
        else:
            self.header.append(f"{name} = {_literal(plain_constant(item))}")


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in ("triton", "math")


def _literal(plain: Any) -> str:
    if isinstance(plain, dict):
        return f"tl.dtype({plain['triton_type']!r})"
    if isinstance(plain, list):
        return f"({''.join(f'{_literal(item)}, ' for item in plain)})"
    return f'float("{plain}")' if isinstance(plain, float) else repr(plain)


def _enclosed(function: types.FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells}


def _text_from_def(jitted: Any) -> tuple[str, int]:
    """Triton kept the text when the function was defined; the file may have changed since."""
    kept = hasattr(jitted, "raw_src")
    lines, first = (
        (jitted.raw_src, jitted.starting_line_number) if kept else inspect.getsourcelines(jitted.fn)
    )
    skipped = next(number for number, line in enumerate(lines) if re.match(r"\s*def\s", line))
    return textwrap.dedent("".join(lines[skipped:])), first + skipped
