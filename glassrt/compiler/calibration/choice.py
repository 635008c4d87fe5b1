"""Settles a build's precisions from its samples, calibration cache and tolerance."""

from __future__ import annotations

import dataclasses
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from glassrt.compiler.calibration import histogram, measurements, simulation
from glassrt.compiler.calibration.budget import Budget
from glassrt.compiler.calibration.measurements import Measurements, fingerprint
from glassrt.compiler.calibration.samples import Feed
from glassrt.compiler.frontend.importer import ImportedModel
from glassrt.compiler.frontend.model_file import proto_of
from glassrt.compiler.frontend.order import all_nodes, node_name
from glassrt.compiler.frontend.plugin_call import plugin_nodes
from glassrt.compiler.passes import simplify
from glassrt.compiler.passes.quantize_attention import OPERAND_SUFFIXES
from glassrt.compiler.target import Target
from glassrt.plan.options import BuildOptions
from glassrt.plan.precisions import Precisions, matches
from glassrt.plan.source import SourceModel
from glassrt.support import dtypes
from glassrt.support.arguments import NUMBER, PATH, SWITCH, TEXT, Kind, optional, require
from glassrt.support.errors import BuildError, notice

CALIBRATIONS = (*histogram.METHODS, "per-token")
_QUANTIZED_OPS = {
    "DequantizeLinear",
    "MatMulInteger",
    "ConvInteger",
    "QLinearConv",
    "QLinearMatMul",
    "MatMulNBits",
    "TRT_FP8DequantizeLinear",
}


@dataclass
class Request:
    """The keywords of `build` that are used up by choosing precisions."""

    samples: Sequence[Feed] = ()
    calibration: str | None = None
    calibration_cache: str | os.PathLike[str] | None = None
    tolerance: float | None = None
    promote: bool = True

    def __post_init__(self) -> None:
        require(optional(TEXT), BuildError, calibration=self.calibration)
        require(optional(PATH), BuildError, calibration_cache=self.calibration_cache)
        require(SWITCH, BuildError, promote=self.promote)
        require(
            Kind(NUMBER.types | None, "a positive number"), BuildError, tolerance=self.tolerance
        )


def choose_precisions(
    source: SourceModel, options: BuildOptions, target: Target, request: Request
) -> Precisions:
    return _Chooser(source, options, target, request).choose()


class _Chooser:
    def __init__(
        self, source: SourceModel, options: BuildOptions, target: Target, request: Request
    ) -> None:
        self.source, self.options, self.target, self.request = source, options, target, request
        self.precisions, self.feeds = options.precisions, request.samples
        for pattern in self.precisions.overrides:
            if not any(matches(node_name(node), pattern) for node in self.nodes):
                raise BuildError(f'a precision is set for "{pattern}", which matches no node')
        self.method = self._method()
        tolerance = request.tolerance
        if tolerance is not None:
            if not 0 < tolerance < math.inf:
                raise BuildError(f"tolerance must be a positive number, not {tolerance!r}")
            if not self.feeds:
                raise BuildError("a tolerance needs samples to measure the error on")

    def choose(self) -> Precisions:
        found = self._measurements()
        calibration = (found.method or self.method) if self.method else "per-token"
        chosen = dataclasses.replace(
            self.precisions,
            peaks=found.peaks if self.request.promote else {},
            reaches=self._wanted(found.reaches) if self.method else {},
            per_token=self.precisions.uses_8_bits and self.method is None,
            calibration=calibration if self.precisions.uses_8_bits else None,
            promote=bool(self.request.promote),
        )
        if self.method and not found.reaches and not self.feeds and not self._is_quantized():
            raise BuildError(
                "8-bit precision needs the ranges of activations. Give samples, or a calibration "
                'cache, or calibration="per-token" to find them at run time'
            )
        if self.request.tolerance is None:
            return chosen
        if problem := self._why_not_simulated():
            raise BuildError(problem)
        budget = Budget(self.model.graph, self.model.signature, self.feeds)
        chosen, error = budget.meet(self.request.tolerance, chosen)
        if chosen.raised:
            counts = Counter(chosen.raised.values())
            kept = " and ".join(f"{count} in {name}" for name, count in counts.items())
            kept = "everything in fp32" if "*" in chosen.raised else f"of its layers {kept}"
            notice(f"for the tolerance, the engine keeps {kept}; the samples' error is {error:.1e}")
        return dataclasses.replace(chosen, error=error, tolerance=float(self.request.tolerance))

    @cached_property
    def nodes(self) -> list[onnx.NodeProto]:
        return list(all_nodes(proto_of(self.source)))

    @cached_property
    def model(self) -> ImportedModel:
        model = simulation.import_for(self.feeds, self.source, self.options, self.target)
        return ImportedModel(simplify(model.graph, self.precisions), model.signature)

    def _wanted(self, reaches: dict[str, float]) -> dict[str, float]:
        """An attention's ranges serve only if a pattern asks for 8 bits."""
        if self.precisions.overrides_to_8_bits:
            return reaches
        return {name: x for name, x in reaches.items() if not name.endswith(OPERAND_SUFFIXES)}

    def _method(self) -> str | None:
        """None where no activation needs a measured range."""
        given = self.request.calibration
        name = given and str(given).lower().replace("_", "-")
        if name and name not in CALIBRATIONS:
            raise BuildError(f"unknown calibration {given!r}; choose from {CALIBRATIONS}")
        if name and not self.precisions.uses_8_bits:
            raise BuildError(f"calibration applies to int8 and fp8, not {self.precisions.default}")
        return (name or "max") if self.precisions.uses_8_bits and name != "per-token" else None

    def _measurements(self) -> Measurements:
        given = self.request.calibration_cache
        path = Path(given).expanduser() if given else None
        if path is None:
            needed = self.method or (
                self.request.promote and self.precisions.half == dtypes.FLOAT16
            )
            return self._measure() if self.feeds and needed else Measurements({}, {})
        model = measurements.model_fingerprint(self.source)
        samples = fingerprint(array for feed in self.feeds for array in feed.values())
        if path.exists() or not self.feeds:
            found = measurements.read_file(path, self.source)
            asked = self.method if self.request.calibration or not found.reaches else None
            problem = None
            if found.model not in (None, model):
                problem = "was made for another model"
            elif found.model and asked not in (None, found.method):
                problem = f"has no {asked} calibration"
            if problem and not self.feeds:
                raise BuildError(f"{path} {problem}; give samples to make it again")
            if not problem and (not self.feeds or found.samples in (None, samples)):
                if self.method and not (found.method or found.peaks):
                    self._announce_gaps(found)
                return found
        found = dataclasses.replace(self._measure(), model=model, samples=samples)
        measurements.write_file(path, found)
        return found

    def _announce_gaps(self, found: Measurements) -> None:
        """TensorRT's cache has no mark at its end, so a cut between two lines shows only here."""
        if layers := measurements.layers_without_range(self.source, found.reaches):
            notice(
                f"the calibration has no range for {len(layers)} of the layers, such as "
                f'"{layers[0]}", so those run in FP16. If it came from a cache, that may be cut '
                "short"
            )

    def _measure(self) -> Measurements:
        if problem := self._why_not_simulated():
            if self.method:
                raise BuildError(problem)
            notice(f"values that outgrow FP16 were not looked for: {problem}")
            return Measurements({}, {})
        reference = simulation.program_in_fp32(self.model.graph, self.model.signature)
        return measurements.measure(reference, self.feeds, self.method)

    def _why_not_simulated(self) -> str | None:
        """A plugin's own code may hang or fault, so it never runs in the builder's process."""
        for instance in plugin_nodes(self.model.graph):
            if "reference" not in instance.plugin.functions:
                return f"to run samples on the CPU, {instance.label} needs a reference function"
        return None

    def _is_quantized(self) -> bool:
        return any(node.op_type in _QUANTIZED_OPS for node in self.nodes)
