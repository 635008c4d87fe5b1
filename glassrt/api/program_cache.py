"""An engine's programs: normally one. Inputs that decide ranks or axes each get their own."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from glassrt.compiler.target import Build, Target
from glassrt.plan.options import BuildOptions, Profile
from glassrt.plan.precisions import Narrowing
from glassrt.plan.signature import TOO_LARGE_TO_INDEX, AssumptionError, Signature, Sizes
from glassrt.plan.source import SourceModel
from glassrt.runtime.program import Overflow, PlanProgram, Program, Shapes
from glassrt.support.errors import GlassError, InputError, ModelError, UnsupportedError, notice
from glassrt.targets import compile_program
from glassrt.tools.describe.plans import describe_plan

_MOST_KEPT = 32
# Specializing on more would be computing the model at build time.
_LARGEST_FIXED_INPUT = 256
# Each takes a compilation, so a run that needs more has everything widened at once.
_MOST_WIDENINGS = 16


class ProgramCache(Build):
    def __init__(
        self, source: SourceModel, options: BuildOptions, target: Target, ready: Program | None
    ) -> None:
        super().__init__(source, options, target)
        self._fixed_inputs: frozenset[str] = frozenset()
        self._fixed_shapes = False
        self._special: OrderedDict[Hashable, Program] = OrderedDict()
        self._lock = threading.Lock()
        self.generation = 0  # counts the times that programs were replaced
        self.may_rebuild = True
        self.outgrown: weakref.WeakSet[Program] = weakref.WeakSet()  # replaced by wider ones
        self.general = ready or self._compile(options, {})
        if self.general is None:
            from glassrt.compiler.frontend.declared import declared_signature

            self.signature = declared_signature(source, options)
        else:
            self.signature = self.general.signature

    def __contains__(self, program: Program) -> bool:
        return program is self.general or program in list(self._special.values())

    @property
    def shape_inputs(self) -> list[str]:
        read = {value.input for value in self.signature.host_values} | self._fixed_inputs
        return [spec.name for spec in self.signature.inputs if spec.name in read]

    def describe(self) -> dict[str, Any]:
        program = self.general or next(reversed(self._special.values()), None)
        fixed = {"specialized_on": sorted(self._fixed_inputs)} if self.general is None else {}
        if program is None:
            return fixed | {"arena_bytes": 0, "weight_bytes": 0, "steps": [], "kernels": []}
        if isinstance(program, PlanProgram):
            return fixed | describe_plan(program)
        from glassrt.targets.cpu import CpuProgram
        from glassrt.tools.describe.cpu import describe_cpu

        assert isinstance(program, CpuProgram)
        return fixed | describe_cpu(program, program.history)

    def close(self) -> None:
        for program in filter(None, [self.general, *self._special.values()]):
            program.close()

    def refit(self, source: SourceModel, options: BuildOptions) -> None:
        """Nothing changes unless the model with the new weights compiles."""
        from glassrt.compiler.frontend.registry import SpecializationNeeded
        from glassrt.compiler.pipeline import replan

        old = new = self.general
        try:
            if isinstance(old, PlanProgram):
                plan = replan(source, options, self.target, old.plan)
                self._require_same_interface(plan.signature)
                if not old.take_weights(plan, source):
                    new = PlanProgram(plan, source, self.target, self.options.memory_limit)
            elif old is not None:
                new = compile_program(source, options, self.target)
                self._require_same_interface(new.signature)
        except SpecializationNeeded as needed:
            raise InputError(f"with the new weights, {needed.reason}") from None
        if new is not old and self.target.name == "cuda":
            notice(
                "the new weights changed the engine's kernels or memory; contexts and bindings "
                "follow, but CUDA graphs that you captured yourself must be captured again"
            )
        with self._lock:
            self.generation += new is not old or bool(self._special)
            self.source, self.options, self.general = source, options, new
            self._special.clear()

    def widen(self, program: Program, narrowing: Narrowing, earlier: int) -> None:
        """Keeps in FP32 what overflowed in `program`. The same run had `earlier` overflows."""
        if not self.may_rebuild:
            raise Overflow(narrowing, "Widening it needs an engine loaded with rebuild=True")
        with self._lock:
            if program not in self:  # another thread was first
                return
            old = self.options.precisions
            if narrowing.operands and old.widens_operands(narrowing.node):
                raise Overflow(narrowing, "Its plugin has no format with a wider type")
            everything = earlier >= _MOST_WIDENINGS
            precisions = old.widening(Narrowing("*", True) if everything else narrowing)
            if precisions == old:
                raise Overflow(narrowing, "It cannot be widened")
            options = dataclasses.replace(self.options, precisions=precisions)
            try:
                new = self.general and self._recompiled(options)
            except (ImportError, GlassError) as error:
                raise Overflow(narrowing, f"Widening it needs a rebuild ({error})") from None
            self.outgrown.update(filter(None, [self.general, *self._special.values()]))
            self.options, self.general = options, new
            self._special.clear()
            self.generation += 1
        what = "all values" if everything else "it"
        notice(
            f"{narrowing}, so the engine now keeps {what} in FP32. Save the engine to keep that, "
            "or build with samples"
        )

    def _recompiled(self, options: BuildOptions) -> Program:
        from glassrt.compiler.pipeline import replan

        self.target.plugins.require(options.plugins, "rebuilding it needs that")
        # A plugin's other format has to be checked, which only a whole build does.
        if isinstance(self.general, PlanProgram) and not self.target.plugins.used:
            plan = replan(self.source, options, self.target, self.general.plan)
            return PlanProgram(plan, self.source, self.target, options.memory_limit)
        return compile_program(self.source, options, self.target)

    def _require_same_interface(self, signature: Signature) -> None:
        for ours, new in zip(self.signature.outputs, signature.outputs):
            if ours != new:
                raise InputError(f'the new weights would change the shape of "{ours.name}"')

    def select(
        self,
        shapes: Shapes,
        read: Callable[[str], np.ndarray],
        refuted: frozenset[str] = frozenset(),
    ) -> tuple[Program, Sizes]:
        """`refuted` has the signature's guesses that are wrong for these inputs."""
        broken = None
        try:
            general = None if refuted else self.general
            program = general or self._specialized(shapes, read, self._fixed_shapes, None, refuted)
            return self._solved(program, shapes, read, refuted)
        except AssumptionError as error:
            broken = error
        # Dim names are only hints, so the model itself decides whether these inputs are valid.
        try:
            program = self._specialized(shapes, read, True, broken, refuted)
        except ImportError:
            raise broken from None
        except InputError as error:
            raise InputError(f"{broken}\n{error}") from None
        return self._solved(program, shapes, read, refuted)

    def _solved(
        self,
        program: Program,
        shapes: Shapes,
        read: Callable[[str], np.ndarray],
        refuted: frozenset[str],
    ) -> tuple[Program, Sizes]:
        try:
            return program, program.signature.solve(shapes, read)
        except InputError as error:
            refuted = program.signature.guess_again(error, [refuted])
        return self.select(shapes, read, refuted)

    def _specialized(
        self,
        shapes: Shapes,
        read: Callable[[str], np.ndarray],
        by_shape: bool,
        cause: AssumptionError | None,
        refuted: frozenset[str],
    ) -> Program:
        following = {spec.name for spec in self.signature.inputs if spec.follows_state}
        shapes = {name: shape for name, shape in shapes.items() if name not in following}
        with self._lock:
            while True:
                by_shape |= self._fixed_shapes
                fixed = {
                    name: self._value(name, shapes, read) for name in sorted(self._fixed_inputs)
                }
                values = tuple((name, x.shape, x.tobytes()) for name, x in fixed.items())
                key = values, refuted, tuple(sorted(shapes.items())) if by_shape else None
                if key in self._special:
                    self._special.move_to_end(key)
                    return self._special[key]
                exact = {n: Profile(s, s, s) for n, s in shapes.items() if by_shape or n in fixed}
                options = dataclasses.replace(self.options, shapes=self.options.shapes | exact)
                if TOO_LARGE_TO_INDEX in refuted:
                    options = dataclasses.replace(options, force_64bit_indices=True)
                try:
                    program = self._compile(options, fixed, by_shape, refuted)
                except UnsupportedError:
                    raise
                except ModelError as error:
                    raise InputError(str(error)) from None
                if program is not None:
                    self._keep(key, program)
                    what = [f'"{name}" = {x.tolist()}' for name, x in fixed.items()]
                    if by_shape:
                        what.append(f"shapes {list(map(list, shapes.values()))}")
                    what += [f"these inputs ({guess.split('. ')[0]})" for guess in sorted(refuted)]
                    notice(
                        f"specialized the engine for {', '.join(what)}"
                        + (f": {cause}" if cause else "")
                    )
                    return program

    def _value(self, name: str, shapes: Shapes, read: Callable[[str], np.ndarray]) -> np.ndarray:
        if np.prod(shapes[name]) > _LARGEST_FIXED_INPUT:
            raise UnsupportedError(
                f'the data of "{name}" decides a rank or an axis, and is too large'
            )
        return np.array(read(name))

    def _keep(self, key: Hashable, program: Program) -> None:
        self._special[key] = program
        if len(self._special) > _MOST_KEPT:
            self._special.popitem(last=False)
        if self.general is None:  # the file may have left out an output's type, or have it wrong
            self.signature.outputs = [
                dataclasses.replace(declared, dtype=found.dtype)
                for declared, found in zip(self.signature.outputs, program.signature.outputs)
            ]

    def _compile(
        self,
        options: BuildOptions,
        fixed: dict[str, np.ndarray],
        by_shape: bool = False,
        refuted: frozenset[str] = frozenset(),
    ) -> Program | None:
        """None if more has to be fixed first; what that is gets remembered."""
        from glassrt.compiler.frontend.registry import SpecializationNeeded

        try:
            return compile_program(self.source, options, self.target, fixed, refuted)
        except SpecializationNeeded as needed:
            new_inputs = needed.inputs - self._fixed_inputs - {""}
            if not new_inputs and (by_shape or not needed.shapes):
                raise UnsupportedError(f"data decides a rank or an axis: {needed.reason}") from None
            self._fixed_inputs |= new_inputs
            self._fixed_shapes |= needed.shapes and not new_inputs
            what = f"the values of {sorted(new_inputs)}" if new_inputs else "the input shapes"
            notice(f"the engine is compiled at first use, for {what}: {needed.reason}")
            return None
