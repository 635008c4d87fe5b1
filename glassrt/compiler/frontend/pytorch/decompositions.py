"""Other operators in place of those that the ONNX exporter lacks, or translates wrongly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from glassrt.compiler.frontend.pytorch import fast_paths

aten = torch.ops.aten
Decomposition = Callable[..., Any]

# For each operator: which calls need it, going by their arguments, and the decomposition.
_OWN: dict[Any, tuple[Callable[..., Any], Decomposition]] = {}
_NORMS = (
    *(aten.batch_norm, aten.instance_norm, aten.native_batch_norm, aten.cudnn_batch_norm),
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional),
    aten._batch_norm_with_update_functional,
)


def decompositions_for(program: torch.export.ExportedProgram) -> dict[Any, Decomposition]:
    """Only those that the program needs, since applying any takes another trace."""
    graphs = (x.graph for x in program.graph_module.modules() if isinstance(x, fx.GraphModule))
    nodes = [x for graph in graphs for x in graph.nodes if hasattr(x.target, "overloadpacket")]
    table: dict[Any, Decomposition] = {}
    for node in nodes:
        if (operator := _out_of_place(node.target)) in _OWN:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
            if _OWN[operator][0](*args, **kwargs):
                table[operator] = _where_needed(*_OWN[operator])
    if any(map(_is_training_norm, nodes)):
        known = {**torch._decomp.decomposition_table, **dict(torch.export.default_decompositions())}
        table |= {x: how for x, how in known.items() if getattr(x, "overloadpacket", 0) in _NORMS}
    return table


def _out_of_place(operator: Any) -> Any:
    name, _, overload = operator.__name__.partition(".")
    return getattr(getattr(aten, name.removesuffix("_"), None), overload, operator)


def _where_needed(needed: Callable[..., Any], decomposition: Decomposition) -> Decomposition:
    return lambda *a, **k: decomposition(*a, **k) if needed(*a, **k) else NotImplemented


def _is_training_norm(node: fx.Node) -> bool:
    """The exporter would use the running statistics, and not update them."""
    given = dict(zip((x.name for x in node.target._schema.arguments), node.args)) | node.kwargs
    on_batch = given.get("training") or given.get("use_input_stats")
    return bool(on_batch) and given.get("running_mean") is not None


def _replaces(
    operator: Any, when: Callable[..., Any] = lambda *args, **kwargs: True
) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        _OWN[operator] = when, decomposition
        return decomposition

    return register


_replaces(aten._native_multi_head_attention.default)(fast_paths.multi_head_attention)
_replaces(aten._transformer_encoder_layer_fwd.default)(fast_paths.encoder_layer)


def _is_real(x: Tensor) -> bool:
    return x.is_floating_point()


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@_replaces(aten.log1p.default, when=_is_real)
def _log1p(x: Tensor) -> Tensor:
    """The exporter's loses the digits of a small x, as its expm1 does."""
    wide = _widened(x)
    series = wide * (1 - wide * (1 / 2 - wide * (1 / 3 - wide / 4)))
    return torch.where(wide.abs() < _series_limit(wide), series, (1 + wide).log()).to(x.dtype)


@_replaces(aten.expm1.default, when=_is_real)
def _expm1(x: Tensor) -> Tensor:
    wide = _widened(x)
    series = wide * (1 + wide * (1 / 2 + wide * (1 / 6 + wide / 24)))
    return torch.where(wide.abs() < _series_limit(wide), series, wide.exp() - 1).to(x.dtype)


def _series_limit(x: Tensor) -> float:
    """Where four terms are as exact as the plain formula."""
    return torch.finfo(x.dtype).eps ** 0.2


@_replaces(aten.log_sigmoid.default)
def _log_sigmoid(x: Tensor) -> Tensor:
    """The exporter's is infinite for a large negative x."""
    return x.clamp(max=0) - _log1p((-x.abs()).exp())


@_replaces(aten.rms_norm.default)
def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """On a GPU it would become `_fused_rms_norm`, which the exporter lacks."""
    return _fused_rms_norm(x, shape, weight, eps)[0]


@_replaces(aten._fused_rms_norm.default)
def _fused_rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    wide = _widened(x)
    square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    gain = torch.rsqrt(square + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return (wide * gain if weight is None else wide * gain * weight).to(x.dtype), gain


def _is_legacy_empty(x: Tensor) -> bool:
    return x.ndim == 1 and isinstance(x.shape[0], int) and x.shape[0] == 0


def _mixes_ranks(tensors: Sequence[Tensor], dim: int = 0) -> bool:
    return len({x.ndim for x in tensors}) > 1


@_replaces(aten.cat.default, when=_mixes_ranks)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = tensors[0].dtype
    for x in tensors:
        dtype = torch.promote_types(dtype, x.dtype)
    return torch.cat([x.to(dtype) for x in tensors if not _is_legacy_empty(x)], dim)


def _has_divisor(*args: Any, divisor_override: int | None = None, **kwargs: Any) -> bool:
    return (args[6] if len(args) > 6 else divisor_override) is not None


def _pool_with_divisor(rank: int, pool: Callable[..., Tensor]) -> Decomposition:
    def decomposition(
        x: Tensor,
        kernel_size: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int = 1,
    ) -> Tensor:
        given = kernel_size, stride or kernel_size, padding
        kernel, steps, pads = ((list(part) * rank)[:rank] for part in given)
        widths: list[int] = []
        for size, window, step, pad in zip(x.shape[-rank:], kernel, steps, pads):
            last = (size + 2 * pad - window + (step - 1) * ceil_mode) // step
            last = torch.sym_min(last, (size + pad - 1) // step)
            widths = [pad, last * step + window - size - pad, *widths]
        return pool(functional.pad(x, widths), kernel, steps) * (
            math.prod(kernel) / divisor_override
        )

    return decomposition


_replaces(aten.avg_pool2d.default, when=_has_divisor)(_pool_with_divisor(2, functional.avg_pool2d))
_replaces(aten.avg_pool3d.default, when=_has_divisor)(_pool_with_divisor(3, functional.avg_pool3d))


def _has_spare_source(x: Tensor, dim: int, index: Tensor, src: Tensor, *_: Any, **__: Any) -> bool:
    return src.ndim > 0 and list(map(str, index.shape)) != list(map(str, src.shape))


def _cut_to(index: Tensor, src: Tensor) -> Tensor:
    return src[tuple(slice(size) for size in index.shape)].expand(index.shape)


@_replaces(aten.scatter.src, when=_has_spare_source)
def _scatter(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return aten.scatter.src(x, dim, index, _cut_to(index, src))


@_replaces(aten.scatter_add.default, when=_has_spare_source)
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return x.scatter_add(dim, index, _cut_to(index, src))


@_replaces(aten.scatter_reduce.two, when=lambda *a, **k: a[4] == "mean" or _has_spare_source(*a))
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    src = _cut_to(index, src)
    if reduce != "mean":
        return x.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    counts = torch.full_like(x, int(include_self)).scatter_add(dim, index, torch.ones_like(src))
    sums = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, src)
    rounding = None if x.is_floating_point() else "floor"
    return torch.where(counts > 0, sums.div(counts.clamp(min=1), rounding_mode=rounding), x)


@_replaces(aten.sort.stable)
def _stable_sort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK, which a sort becomes, is always stable."""
    return aten.sort.default(x, dim, descending)


@_replaces(aten.argsort.stable)
def _stable_argsort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Tensor:
    return aten.sort.default(x, dim, descending)[1]


@_replaces(aten.kthvalue.default)
def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    parts = (part.narrow(dim, k - 1, 1) for part in aten.sort.default(x, dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


@_replaces(aten.cdist.default)
def _distances(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


@_replaces(aten.isin.Tensor_Tensor)
def _is_in(
    x: Tensor, known: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    found = (x.unsqueeze(-1) == known.flatten()).any(-1)
    return ~found if invert else found


@_replaces(aten.searchsorted.Tensor)
def _search_sorted(
    boundaries: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Counting needs no order, and so no `sorter`."""
    edges, x = boundaries.unsqueeze(-2) if boundaries.ndim > 1 else boundaries, x.unsqueeze(-1)
    beyond = edges > x if right or side == "right" else edges >= x
    return (~beyond).sum(-1).to(torch.int32 if out_int32 else torch.int64)
