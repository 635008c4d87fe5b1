"""The template that reads the random generator's state, and counts a run in it."""

from __future__ import annotations

from glassrt.compiler.codegen.template import Sizes, Template
from glassrt.compiler.codegen.triton.writer import TritonWriter
from glassrt.compiler.codegen.writer import Scratch
from glassrt.compiler.templates.pointwise import PointwiseTactic
from glassrt.ir.reader import Element
from glassrt.plan.generator import GENERATOR_WORDS, RUNS
from glassrt.support import dtypes


class NextRunTemplate(Template):
    name = "next_run"

    def tactics(self, sizes: Sizes) -> list[PointwiseTactic]:
        return [PointwiseTactic(32, warps=1)]  # so that each word has exactly one thread

    def write(self, kernel: TritonWriter, tactic: PointwiseTactic) -> None:
        (block,) = kernel.programs(1)
        word = kernel.tile("word", block, tactic.columns, GENERATOR_WORDS, axis=0, rank=1)
        state = kernel.pointer(Scratch("generator", dtypes.INT64, GENERATOR_WORDS))
        kernel.line(f"words = tl.load({state} + word, mask=word < {GENERATOR_WORDS}, other=0)")
        kernel.line(f"tl.store({state} + word, words + 1, mask=word == {RUNS})")
        kernel.store(self.group.root.output, (word,), Element("words", dtypes.INT64, 1), word)
