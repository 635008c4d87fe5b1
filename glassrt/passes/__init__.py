"""Graph rewrites, in the order in which they run."""

from collections.abc import Callable

from glassrt.ir import Graph
from glassrt.passes.attention import recover_attention
from glassrt.passes.channels_last import sink_transposes
from glassrt.passes.fold_into_weights import fold_into_weights
from glassrt.passes.legalize import give_results_buffers, legalize
from glassrt.passes.recover import recover_functions
from glassrt.passes.rewrite import share_equal_values
from glassrt.passes.sampling import interleave_sampled_channels, merge_weighted_samples
from glassrt.passes.siblings import merge_sibling_matmuls
from glassrt.passes.verify import verify

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    share_equal_values,
    recover_functions,
    recover_attention,
    merge_weighted_samples,
    sink_transposes,
    fold_into_weights,
    merge_sibling_matmuls,
    interleave_sampled_channels,
    legalize,
    give_results_buffers,
)


def optimize(graph: Graph) -> Graph:
    for step in PASSES:
        before, graph = graph, step(graph)
        verify(graph, before, step.__name__)
    return graph
