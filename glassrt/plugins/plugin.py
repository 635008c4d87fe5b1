"""The declaration of a plugin."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from glassrt.plugins.attributes import Attribute
from glassrt.plugins.errors import running_code_of
from glassrt.plugins.formats import Format
from glassrt.plugins.patterns import Pattern
from glassrt.runtime.nvinfer import STATE
from glassrt.support.dtypes import DType
from glassrt.support.errors import PluginError

F = TypeVar("F", bound=Callable[..., Any])
Shapes = Mapping[str, str | None] | Sequence[str]


class Plugin:
    """An operator. It takes every node of its op type, in any domain.

    inputs, outputs: names, each with its shape as text: {"x": "N, C, H, W", "bias?": "C"}. A
        question mark makes an input optional. Names alone leave the shapes to a `shapes` function.
    formats: the type and layout of each input and then each output: "fp16 + int32 + fp16".
    attributes: for each name, a type, a default, or an Attribute with both.
    library: a shared library whose `glassrt_plugin_enqueue` takes the place of `launch`.
    workspace: the bytes of scratch memory that the library needs, as text: "4 * N * C".
    capturable: False if the library waits for the GPU or allocates. A build on a GPU finds out.
    tolerance: how far results may be from the reference, relative to their size.
    check_sizes: for names in the shapes, the sizes that `glassrt plugin check` may try.
    version, namespace: take only nodes with this `plugin_version` or `plugin_namespace`.
    """

    def __init__(
        self,
        op_type: str,
        *,
        inputs: Shapes,
        outputs: Shapes,
        formats: Sequence[str] = ("fp32",),
        attributes: Mapping[str, Any] | None = None,
        library: str | os.PathLike[str] | None = None,
        workspace: str | int = 0,
        capturable: bool = True,
        tolerance: float = 0.0,
        check_sizes: Mapping[str, int | Sequence[int]] | None = None,
        version: str | int | None = None,
        namespace: str | None = None,
    ) -> None:
        if not isinstance(op_type, str) or not op_type:
            raise PluginError(f"a plugin's op type must be a name, not {op_type!r}")
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        self.file = os.path.abspath(caller.f_code.co_filename) if caller else ""
        self.op_type, self.namespace = op_type, namespace
        self.version = None if version is None else str(version)  # nodes have it as text
        self.library = None if library is None else Path(self.file).parent / library
        self.capturable, self.tolerance = bool(capturable), float(tolerance)
        self.check_sizes = dict(check_sizes or {})
        self.functions: dict[str, Callable[..., Any]] = {}
        # These three are for what `at_node` returns.
        self.output_types: list[DType] | None = None  # in place of those that the formats suggest
        # For an output's axis whose size is only a bound, the output that holds the true size.
        self.counted: dict[tuple[int, int], int] = {}
        self.why_unchecked: str | None = None  # if no worker can run it
        try:
            declared = _patterns(inputs)
            self.inputs = {name.removesuffix("?"): shape for name, shape in declared.items()}
            self.optional = {name[:-1] for name in declared if name.endswith("?")}
            self.outputs = _patterns(outputs)
            self.workspace = Pattern(str(workspace))
            self.attributes = {n: Attribute.of(n, x) for n, x in (attributes or {}).items()}
            texts = [formats] if isinstance(formats, str) else formats
            count = len(self.inputs) + len(self.outputs)
            self.formats = list(dict.fromkeys(Format.parse(text, count) for text in texts))
            self._check_declaration()
        except PluginError as error:
            raise PluginError(f"the plugin {op_type}: {error}") from None

    def __repr__(self) -> str:
        return f"<Plugin {self.op_type} from {self.file}>"

    def shapes(self, function: F) -> F:
        """Decorates a function that takes a Tensor for each input, and gives the output shapes."""
        return self._keep("shapes", function)

    def launch(self, function: F) -> F:
        """It takes a Tensor for each input and output, and gives a Triton, a Cuda, or several."""
        return self._keep("launch", function)

    def reference(self, function: F) -> F:
        """It takes a NumPy array for each input, and gives the outputs."""
        return self._keep("reference", function)

    def sample(self, function: F) -> F:
        """It takes a np.random.Generator and an array for each input, to make valid in place."""
        return self._keep("sample", function)

    def at_node(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Plugin:
        """A subclass whose outputs or formats depend on the node gives a plugin for just that."""
        return self

    def has_format(self, text: str, attributes: Mapping[str, Any]) -> bool:
        """Whether it can run an engine's step that has this format and these attributes."""
        return STATE not in attributes and text in map(str, self.formats)

    def call(self, role: str, arguments: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """A function gets the attributes that it names, as keywords."""
        function = self.functions[role]
        parameters = list(inspect.signature(function).parameters.values())
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        by_position = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = {p.name for p in parameters if p.kind is not p.VAR_POSITIONAL}
        keywords = {
            name: value
            for name, value in attributes.items()
            if (takes_all or name in names) and name not in by_position[: len(arguments)]
        }
        file = getattr(getattr(function, "__code__", None), "co_filename", self.file)
        with running_code_of(f"the {role} function of the plugin {self.op_type}", file):
            return function(*arguments, **keywords)

    def _keep(self, role: str, function: F) -> F:
        self.functions[role] = function
        return function

    def _check_declaration(self) -> None:
        if not self.outputs or not self.formats:
            raise PluginError("it needs at least one output and one format")
        if shared := self.inputs.keys() & self.outputs.keys():
            raise PluginError(f'"{shared.pop()}" names both an input and an output')
        given = {name for name, a in self.attributes.items() if a.kind is int}
        given.update(*(pattern.defined_names for pattern in self.inputs.values() if pattern))
        results = [*filter(None, self.outputs.values()), self.workspace]
        for pattern in [*filter(None, self.inputs.values()), *results]:
            unknown = sorted(pattern.names - given) + (
                ["_"] if pattern.has_any and pattern in results else []
            )
            if unknown:
                raise PluginError(
                    f'"{pattern.text}" uses "{unknown[0]}", which is neither an axis of an input '
                    "nor an integer attribute"
                )
        if len(self.workspace.axes) != 1:
            raise PluginError(f'the workspace must be one size, not "{self.workspace.text}"')


def _patterns(declared: Shapes) -> dict[str, Pattern | None]:
    if isinstance(declared, str) or not all(isinstance(name, str) for name in declared):
        raise PluginError(f"inputs and outputs are a dict or a list of names, not {declared!r}")
    texts = declared if isinstance(declared, Mapping) else dict.fromkeys(declared)
    return {name: None if text is None else Pattern(text) for name, text in texts.items()}
