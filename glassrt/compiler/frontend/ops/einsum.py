"""Einstein summation, as matrix products wherever it is one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from glassrt import symbolic as sym
from glassrt.compiler.frontend.registry import onnx_op
from glassrt.ir import Value, ops
from glassrt.support.errors import ModelError, ShapeError
from glassrt.symbolic import Dim

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class Term(NamedTuple):
    value: Value
    labels: list[str]  # letters; an ellipsis's axes are "-1", "-2"... from its right end

    def size(self, labels: Sequence[str]) -> Dim:
        return sym.product(self.shape(labels))

    def shape(self, labels: Sequence[str]) -> list[Dim]:
        """With 1 for labels that it lacks."""
        sizes = dict(zip(self.labels, self.value.shape))
        return [sizes.get(label, 1) for label in labels]

    def arranged(self, labels: Sequence[str]) -> Value:
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return ops.reshape(ops.transpose(self.value, order), self.shape(labels))

    def summed_except(self, kept: Collection[str]) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return Term(ops.reduce("sum", self.value, axes, keep=False), labels)


@onnx_op("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    terms, output = _parse(equation, operands)
    terms = _with_common_sizes([_diagonals(term) for term in terms])
    while len(terms) > 1:
        sizes = {label: sym.hint(term.size([label])) for term in terms for label in term.labels}
        pairs = itertools.combinations(range(len(terms)), 2)
        needed = {pair: _needed_after(terms, pair, output) for pair in pairs}
        i, j = min(
            needed, key=lambda pair: sym.hint(sym.product(map(sizes.__getitem__, needed[pair])))
        )
        terms[i] = _contract(terms[i], terms[j], needed[i, j])
        del terms[j]
    return terms[0].summed_except(output).arranged(output)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Term], list[str]]:
    given, arrow, result = "".join(equation.split()).partition("->")
    texts = given.split(",")
    if len(texts) != len(operands):
        raise ModelError(f"{equation!r} has {len(texts)} terms for {len(operands)} inputs")
    terms = []
    for text, x in zip(texts, operands):
        terms.append(Term(x, _labels(text, x.rank - len(text.replace("...", "")))))
        if len(terms[-1].labels) != x.rank:
            raise ShapeError(f"the term {text!r} does not fit {x}")
    used = [label for term in terms for label in term.labels]
    if not arrow:
        result = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    output = _labels(result, len({label for label in used if not label.isalpha()}))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ModelError(f"the output of {equation!r} repeats a label, or has one of its own")
    return terms, output


def _labels(text: str, unnamed: int) -> list[str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ModelError(f"cannot read the term {text!r}")
    return [*match[1], *(map(str, range(-unnamed, 0)) if match[2] else ()), *match[3]]


def _diagonals(term: Term) -> Term:
    x, labels = term
    for label in dict.fromkeys(labels):
        same = [axis for axis, other in enumerate(labels) if other == label]
        if len(same) > 1:
            for axis in same:
                ops.require_equal(x.shape[same[0]], x.shape[axis], f"{label!r} has two sizes")
            others = [axis for axis in range(x.rank) if axis not in same]
            positions = [ops.iota(x.shape[same[0]])] * len(same)
            x = ops.transpose(x, others + same)
            x = ops.gather(x, *positions, axis=len(others), strict=False)
            labels = [labels[axis] for axis in others] + [label]
    return Term(x, labels)


def _with_common_sizes(terms: list[Term]) -> list[Term]:
    """An axis of size 1 broadcasts, which is the same as not having its label."""
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size != 1:
                sizes[label] = ops.require_equal(sizes[label], size, f"{label!r} has two sizes")
    result = []
    for term in terms:
        labels = [label for label in term.labels if term.size([label]) != 1 or sizes[label] == 1]
        result.append(Term(ops.reshape(term.value, [sizes[label] for label in labels]), labels))
    return result


def _needed_after(terms: list[Term], pair: tuple[int, int], output: list[str]) -> list[str]:
    """The pair's labels that outlive its product, in the order that the output has them."""
    later = output + [label for k, t in enumerate(terms) if k not in pair for label in t.labels]
    own = {label for k in pair for label in terms[k].labels}
    return [label for label in dict.fromkeys(later) if label in own]


def _contract(a: Term, b: Term, kept: list[str]) -> Term:
    a, b = a.summed_except(kept + b.labels), b.summed_except(kept + a.labels)
    if kept and kept[-1] not in b.labels:  # the result's last axis should come from the right
        a, b = b, a
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in kept if label not in b.labels]
    columns = [label for label in kept if label not in a.labels]
    if not inner or not rows + columns:
        return Term(
            a.arranged(kept + inner) * b.arranged(kept + inner), kept + inner
        ).summed_except(kept)
    batch = [label for label in kept if label not in rows + columns]
    lead = a.shape(batch)
    left = ops.reshape(a.arranged(batch + rows + inner), [*lead, a.size(rows), a.size(inner)])
    right = ops.reshape(
        b.arranged(batch + columns + inner), [*lead, b.size(columns), a.size(inner)]
    )
    product = ops.matmul(left, ops.move_axis(right, -1, -2))
    shape = lead + a.shape(rows) + b.shape(columns)
    return Term(ops.reshape(product, shape), batch + rows + columns)
