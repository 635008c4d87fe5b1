"""Turns a file into what replicas start from. Whatever is slow happens here, once."""

from __future__ import annotations

import functools
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from glassrt.api.building import build
from glassrt.api.engine import Engine
from glassrt.api.loading import load
from glassrt.container.timing_cache import TimingCache
from glassrt.plan.signature import TensorSpec
from glassrt.plan.source import SourceModel
from glassrt.serving.batching import BatchRule
from glassrt.serving.protocol import VERSION, InferRequest, tensor_metadata
from glassrt.serving.settings import Settings
from glassrt.serving.tensors import DATATYPES
from glassrt.support.errors import GlassError, GlassWarning, InputError, UnsupportedError, notice

_ALSO_FOR_LOADING = ("cache_dir", "rebuild", "plugins")


@dataclass(frozen=True)
class ModelFile:
    """A file's content, so that no other machine needs the file."""

    name: str
    content: SourceModel | bytes  # a model, or an engine
    keywords: dict[str, Any]  # for `build` or `load`


@dataclass(frozen=True)
class Model:
    name: str
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    batching: BatchRule | None
    why_no_batching: str | None
    load_keywords: dict[str, Any]
    has_state: bool

    @functools.cached_property
    def specs(self) -> tuple[list[TensorSpec], list[TensorSpec]]:
        """The inputs and the outputs, for a process that has no engine."""
        types = {name: dtype for dtype, name in DATATYPES.items()}
        inputs, outputs = (
            [TensorSpec(x["name"], types[x["datatype"]], tuple(x["shape"])) for x in tensors]
            for tensors in (self.inputs, self.outputs)
        )
        return inputs, outputs

    @property
    def requests_per_batch(self) -> int:
        return min(self.batching.most_rows, 128) if self.batching else 1

    @property
    def held_requests(self) -> int:
        """By a replica: one batch that runs, and one that forms."""
        return max(8, 2 * self.requests_per_batch)

    def check_sequence(self, request: InferRequest) -> None:
        if self.has_state and request.step is None:
            raise InputError(
                f'model "{self.name}" has state, so each request needs a sequence_id, and the '
                "first of a sequence needs sequence_start"
            )
        if not self.has_state and self.inputs and not request.inputs:
            raise InputError(f'the request has no inputs, and model "{self.name}" has no sequences')

    @property
    def batching_in_words(self) -> str:
        rule = self.batching
        return f"up to {rule.most_rows} rows" if rule else f"off: {self.why_no_batching}"

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "glassrt",
            "inputs": self.inputs,
            "outputs": self.outputs,
        }

    def configuration(self, sequence_timeout: float) -> dict[str, Any]:
        """In the form of Triton Inference Server's, where dims leave out a leading batch."""
        rule = self.batching
        leading = rule and len(rule.batched_inputs) == len(self.inputs)
        rows = rule.most_rows if rule and leading and {*rule.output_axes.values()} == {0} else 0

        def described(tensor: dict[str, Any]) -> dict[str, Any]:
            dims = tensor["shape"][1:] if rows else tensor["shape"]
            return {"name": tensor["name"], "data_type": f"TYPE_{tensor['datatype']}", "dims": dims}

        scheduling: dict[str, Any] = {"dynamic_batching": {}} if rule else {}
        if self.has_state:
            idle = min(round(sequence_timeout * 1e6), (1 << 63) - 1)
            scheduling = {"sequence_batching": {"max_sequence_idle_microseconds": idle}}
        return {
            "name": self.name,
            "platform": "glassrt",
            "max_batch_size": rows,
            "input": list(map(described, self.inputs)),
            "output": list(map(described, self.outputs)),
            "parameters": {"batching": {"string_value": self.batching_in_words}},
        } | scheduling


@dataclass(frozen=True)
class Prepared:
    model: Model
    engine: bytes
    notices: list[str]
    timings: TimingCache | None  # the file's, with what the build has added


def prepare_each(
    files: list[ModelFile],
    target: str,
    settings: Settings,
    prepare_one: Callable[[ModelFile, str, int | None], Prepared | GlassError],
) -> Iterator[Prepared]:
    """It empties `files` as it goes, and adds to their timing cache."""

    def prepared(file: ModelFile) -> Prepared:
        result = prepare_one(file, target, settings.max_batch_size)
        if isinstance(result, GlassError):
            raise result
        for message in result.notices:
            notice(message)
        if result.timings is not None:
            file.keywords["timing_cache"]._entries.update(result.timings._entries)
        if result.model.has_state and (settings.replicas, settings.most_replicas) != (1, 1):
            raise GlassError(
                f"{file.name}: an engine with state needs exactly one replica, which keeps its "
                "sequences"
            )
        return result

    while files:
        yield prepared(files.pop(0))


def prepare(file: ModelFile, target: str, most_rows: int | None) -> Prepared | GlassError:
    """It runs in another process, so notices and errors are returned."""
    keywords: dict[str, Any] = file.keywords | {"target": target}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GlassWarning)
        try:
            if isinstance(file.content, bytes):
                engine = load(file.content, **keywords)
            else:
                engine = build(file.content, **keywords)
            with engine:
                kept = {key: keywords[key] for key in _ALSO_FOR_LOADING if key in keywords}
                model = _describe(file.name, engine, most_rows, kept | {"target": target})
                content = engine.serialize()
        except GlassError as error:
            return GlassError(f"{file.name}: {error}")
    notices = (f"{file.name}: {w.message}" for w in caught if issubclass(w.category, GlassWarning))
    return Prepared(model, content, list(dict.fromkeys(notices)), keywords.get("timing_cache"))


def prepare_in_subprocess(file: ModelFile, target: str, most_rows: int | None) -> Any:
    """Building leaves a CUDA context behind, which would hold memory that replicas need."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import _answer; _answer()"],
        input=pickle.dumps((file, target, most_rows)),
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,  # Ctrl-C is the parent's to handle
    )
    if done.returncode:
        return GlassError(f"{file.name}: the build ended with status {done.returncode}")
    return pickle.loads(done.stdout)


def _answer() -> None:
    """What `prepare_in_subprocess` runs."""
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # what libraries print must not get into the reply
        pickle.dump(prepare(*pickle.load(sys.stdin.buffer)), reply)


def _describe(name: str, engine: Engine, most_rows: int | None, keywords: dict[str, Any]) -> Model:
    from glassrt.serving.independence import prove_independent
    from glassrt.serving.rows import Unproven

    for spec in engine.inputs + engine.outputs:
        if spec.dtype not in DATATYPES:
            raise UnsupportedError(
                f'"{spec.name}" is {spec.dtype}, which the protocol cannot carry'
            )
    try:
        rule, why_not = prove_independent(engine, most_rows), None
    except Unproven as reason:
        rule, why_not = None, str(reason)
    inputs, outputs = (list(map(tensor_metadata, s)) for s in (engine.inputs, engine.outputs))
    return Model(name, inputs, outputs, rule, why_not, keywords, bool(engine.state))
