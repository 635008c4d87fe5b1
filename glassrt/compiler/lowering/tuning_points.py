"""The sizes at which each step is tuned."""

from __future__ import annotations

from glassrt import symbolic as sym
from glassrt.compiler.codegen.template import Template, size_at
from glassrt.compiler.lowering.steps import PlanBuilder
from glassrt.compiler.templates.attention import AttentionTemplate
from glassrt.plan.plan import Plan
from glassrt.plan.signature import Sizes

# A point nearer than this to the typical one, in work, gets no variant of its own.
_DISTINCT_WORK = 1.5


def tuning_points(builder: PlanBuilder) -> dict[str, Sizes]:
    """The profile's low, opt and high sizes. A decoder with none is tuned for one token too."""
    signature = builder.plan.signature
    typical = signature.typical_sizes()
    low, high = dict(typical), dict(typical)
    tokens = set(sym.symbols_in(*(length.after for length in signature.state.lengths)))
    for step in builder.open_steps:
        if isinstance(step.template, AttentionTemplate):
            tokens.update(step.template.tokens)
    for symbol in signature.shape_symbols:
        if isinstance(symbol.high, int):
            low[symbol.key] = max(symbol.low or 0, min(1, symbol.hint))
            high[symbol.key] = symbol.high
        elif symbol in tokens:
            low[symbol.key] = 1
    return {"low": low, "opt": typical, "high": high}


def points_for(template: Template, points: dict[str, Sizes]) -> dict[str, Sizes]:
    """Those that deserve a variant of one step, by rising work."""
    points = {name: dict(x) for name, x in template.tuning_points(points).items()}
    work = {name: size_at(template.work(), sizes) for name, sizes in points.items()}
    wanted = {
        "low": work["low"] * _DISTINCT_WORK < work["opt"],
        "opt": True,
        "high": work["opt"] * _DISTINCT_WORK < work["high"],
    }
    names = [name for name in wanted if wanted[name]]
    if "long" in points and all(_differ(work["long"], work[name]) for name in names):
        names = sorted([*names, "long"], key=work.__getitem__)
    return {name: points[name] for name in names}


def _differ(a: int, b: int) -> bool:
    return min(a, b) * _DISTINCT_WORK < max(a, b)


def are_valid(plan: Plan, sizes: Sizes) -> bool:
    """Sizes that were guessed need not fit each other."""
    state = plan.signature.state  # is timed when it is full
    lengths = {str(x.symbol): sym.evaluate(sym.upper_bound(x.symbol), sizes) for x in state.lengths}
    return (
        all(sym.evaluate(r.left - r.right, sizes) == 0 for r in plan.signature.requirements)
        and all(sym.evaluate(x.holds, sizes | lengths) for x in state.conditions)
        and min(lengths.values(), default=0) >= 0
    )
