"""Graph rewrites, in the order in which they run."""

from collections.abc import Callable
from functools import partial

from glassrt.compiler.passes.attention import recover_attention
from glassrt.compiler.passes.attention_spans import find_spans
from glassrt.compiler.passes.channels_last import sink_transposes
from glassrt.compiler.passes.concats import avoid_concats
from glassrt.compiler.passes.explicit_quantization import use_explicit_quantization
from glassrt.compiler.passes.fold_into_weights import fold_into_weights
from glassrt.compiler.passes.legalize import give_results_buffers, legalize
from glassrt.compiler.passes.overrides import check_overrides
from glassrt.compiler.passes.quantize import quantize
from glassrt.compiler.passes.quantize_attention import quantize_attention
from glassrt.compiler.passes.quantize_weights import announce_if_unused, quantize_weights
from glassrt.compiler.passes.recover import recover_functions
from glassrt.compiler.passes.rewrite import share_equal_values
from glassrt.compiler.passes.sampling import interleave_sampled_channels, merge_weighted_samples
from glassrt.compiler.passes.siblings import merge_sibling_matmuls
from glassrt.compiler.passes.single_taps import multiply_single_taps
from glassrt.compiler.passes.state import update_state_in_place
from glassrt.compiler.passes.summed_products import merge_summed_products
from glassrt.compiler.passes.unused_rows import skip_unused_rows
from glassrt.compiler.passes.upsampling import convolve_before_upsampling
from glassrt.compiler.passes.verify import verify
from glassrt.ir import Graph
from glassrt.ir.allowance import new_allowance
from glassrt.plan.precisions import ALL_FP32, Precisions


def optimize(graph: Graph, precisions: Precisions = ALL_FP32) -> Graph:
    graph = specialize(simplify(graph, precisions), precisions)
    announce_if_unused(graph, precisions)
    return graph


def simplify(graph: Graph, precisions: Precisions) -> Graph:
    """The rewrites that keep the model's own arithmetic."""
    return _run(
        graph,
        share_equal_values,
        partial(use_explicit_quantization, float8=precisions.uses_fp8),
        recover_functions,
        recover_attention,
        merge_weighted_samples,
        sink_transposes,
        fold_into_weights,
        convolve_before_upsampling,
        multiply_single_taps,
        skip_unused_rows,
        partial(merge_sibling_matmuls, precisions=precisions),
        interleave_sampled_channels,
    )


def specialize(graph: Graph, precisions: Precisions) -> Graph:
    """Those that suit it to the precisions and the kernel templates."""
    check_overrides(graph, precisions)
    quantized = partial(quantize, precisions=precisions)
    packed = partial(quantize_weights, precisions=precisions)
    return _run(
        graph,
        partial(quantize_attention, precisions=precisions),
        quantized,
        packed,
        partial(merge_summed_products, precisions=precisions),
        avoid_concats,
        find_spans,
        legalize,
        give_results_buffers,
        update_state_in_place,
    )


@new_allowance()
def _run(graph: Graph, *steps: Callable[[Graph], Graph]) -> Graph:
    for step in steps:
        before, graph = graph, step(graph)
        verify(graph, before, getattr(step, "func", step).__name__)
    return graph
