"""Attention, rotary embedding and the update of a key-value cache."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from glassrt.support import dtypes
from glassrt.trt.enums import NUMPY_TYPES, DataType, LayerType
from glassrt.trt.layers.attributes import Attribute, integer, member
from glassrt.trt.layers.base import ILayer, require
from glassrt.trt.layers.enums import (
    AttentionIOForm,
    AttentionNormalizationOp,
    CausalMaskKind,
    KVCacheMode,
)

if TYPE_CHECKING:
    from glassrt.trt.layers.tensors import ITensor
    from glassrt.trt.layers.writer import Operand, Writer

_PADDED, _PACKED = AttentionIOForm


def _input(index: int) -> property:
    """An optional input, as an attribute."""

    def connect(layer: ILayer, tensor: ITensor | None) -> None:
        if tensor is not None:
            layer.set_input(index, tensor)
        else:
            layer._connect(index, None)
            layer._outdate()

    return property(lambda layer: layer.get_input(index), connect)


class _Tokens(NamedTuple):
    """For each token of a flat list: its sequence, its place there, and that one's length."""

    sequence: Operand
    place: Operand
    length: Operand


def _packed_tokens(w: Writer, x: Operand, bounds: Operand | None) -> _Tokens:
    """Tokens beyond the last bound count as the last sequence's, beyond its length."""
    require(
        x.rank == 3 and bounds and bounds.rank == 1, f"packed {x} needs three axes, and lengths"
    )
    assert bounds is not None
    bounds, token = bounds.cast(dtypes.INT64), w.arange(x.size(0))
    passed = token.unsqueeze(1) >= w.op("Slice", bounds, [1], [-1])
    sequence = w.op("ReduceSum", passed.cast(dtypes.INT64), [1], keepdims=0)
    start = bounds.take(sequence)
    return _Tokens(sequence, token - start, bounds.take(sequence + 1) - start)


def _padded_tokens(w: Writer, x: Operand, lengths: Operand | None) -> _Tokens:
    room, token = x.size(2), w.arange(x.size(0) * x.size(2))
    lengths = lengths.cast(dtypes.INT64) if lengths else w.vector([room]).expand([x.size(0)])
    return _Tokens(token / room, token % room, lengths.take(token / room))


def _as_one_sequence(x: Operand) -> Operand:
    if x.rank == 3:
        return x.move(0, 1).unsqueeze(0)
    batch, heads, tokens, width = x.sizes()
    return x.move(0, 1).reshape([1, heads, batch * tokens, width])


class IAttention(ILayer):
    """It applies no scale. TensorRT lists it as two layers, and here it is one."""

    _kind = LayerType.ATTENTION_OUTPUT
    _most_inputs, _needs_explicit_batch = 7, True
    norm_op = Attribute(member(AttentionNormalizationOp))
    causal_kind = Attribute(member(CausalMaskKind), CausalMaskKind.NONE)
    decomposable = Attribute(bool, False)  # has no effect: what cannot be fused is decomposed
    normalization_quantize_to_type = Attribute(member(DataType, DataType.INT8, DataType.FP8))
    query_form = Attribute(member(AttentionIOForm), _PADDED)
    key_value_form = Attribute(member(AttentionIOForm), _PADDED)
    mask, normalization_quantize_scale, query_lengths, key_value_lengths = map(_input, range(3, 7))

    @property
    def causal(self) -> bool:
        return self.causal_kind != CausalMaskKind.NONE

    @causal.setter
    def causal(self, causal: bool) -> None:
        self.causal_kind = CausalMaskKind.UPPER_LEFT if causal else CausalMaskKind.NONE

    def _write(self, w: Writer, q: Operand, k: Operand, v: Operand, *given: Any) -> Operand:
        mask, scale, query_bounds, lengths = (*given, *[None] * 4)[:4]
        q, k, v = w.same_type(q, k, v)
        for x, form in ((q, self.query_form), (k, self.key_value_form), (v, self.key_value_form)):
            require(x.rank == 4 - (form == _PACKED), f"{x} does not have the form {form.name}")
        if q.rank == k.rank == 4:
            return self._attend(w, q, k, v, mask, self._visible(w, q, k, lengths), scale)

        # All sequences become one, in which a token sees only those of its own.
        require(mask is None, "packed tokens cannot have a mask")
        rows = _packed_tokens(w, q, query_bounds) if q.rank == 3 else _padded_tokens(w, q, None)
        keys = (_packed_tokens if k.rank == 3 else _padded_tokens)(w, k, lengths)
        rows = _Tokens(*(x.unsqueeze(1) for x in rows))
        visible = [rows.sequence.equals(keys.sequence), keys.place < keys.length]
        if self.causal:
            lower = self.causal_kind == CausalMaskKind.LOWER_RIGHT
            last = rows.place + keys.length - rows.length if lower else rows.place
            visible.append(keys.place <= last)
        k, v = _as_one_sequence(k), _as_one_sequence(v)
        y = self._attend(w, _as_one_sequence(q), k, v, None, visible, scale)
        if q.rank == 3:
            return y.squeeze(0).move(0, 1)
        return y.reshape([q.size(1), q.size(0), q.size(2), v.size(-1)]).move(0, 1)

    def _visible(self, w: Writer, q: Operand, k: Operand, lengths: Operand | None) -> list[Operand]:
        key, query = w.arange(k.size(2)), w.arange(q.size(2)).unsqueeze(1)
        end = lengths.cast(dtypes.INT64).along(0, 4) if lengths else k.size(2)
        visible = [key < end] if lengths else []
        if self.causal_kind == CausalMaskKind.LOWER_RIGHT:
            query = query + (end - q.size(2))
        return [*visible, key <= query] if self.causal else visible

    def _attend(
        self,
        w: Writer,
        q: Operand,
        k: Operand,
        v: Operand,
        mask: Operand | None,
        visible: list[Operand],
        scale: Operand | None,
    ) -> Operand:
        is_softmax = self.norm_op == AttentionNormalizationOp.SOFTMAX
        hidden = w.constant(-math.inf if is_softmax else 0, q.dtype)
        bias = mask.cast(q.dtype) if mask and mask.dtype != dtypes.BOOL else None
        visible = [*visible, mask] if mask and not bias else visible
        allowed = reduce(operator.and_, visible) if visible else None
        if is_softmax and scale is None:
            mask = w.op("Where", allowed, bias, hidden) if allowed and bias else allowed or bias
            if mask:  # Attention would pad a short one, and not broadcast it
                mask = mask.expand([q.size(2), k.size(2)])
            return w.op("Attention", q, k, v, mask, scale=1.0)

        if q.shape[1] != k.shape[1]:  # consecutive query heads share a key head
            sharing = w.vector([q.size(1)]) / k.size(1)
            k, v = (x.take(w.arange(q.size(1)) / sharing, 1) for x in (k, v))
        scores = w.op("MatMul", q, k.move(2, 3))
        scores = scores + bias if bias else scores
        scores = w.op("Where", allowed, scores, hidden) if allowed else scores
        scores = w.op("Softmax", scores, axis=-1) if is_softmax else scores
        if scale is not None:
            narrow = self.normalization_quantize_to_type
            require(narrow, "a scale needs normalization_quantize_to_type")
            scale = scale.cast(q.dtype)
            scores = w.op("QuantizeLinear", scores, scale, output_dtype=NUMPY_TYPES[narrow])
            scores = w.op("DequantizeLinear", scores, scale)
        return w.op("MatMul", scores, v)


class IRotaryEmbeddingLayer(ILayer):
    _kind = LayerType.ROTARY_EMBEDDING
    _most_inputs, _needs_explicit_batch = 4, True
    interleaved = Attribute(bool)
    rotary_embedding_dim = Attribute(integer(0))

    def _write(
        self, w: Writer, x: Operand, cos: Operand, sin: Operand, positions: Operand | None = None
    ) -> Operand:
        require(x.rank == 4, f"{x} is not [batch, heads, tokens, size]")
        return w.op(
            "RotaryEmbedding",
            x,
            cos.cast(x.dtype),
            sin.cast(x.dtype),
            positions and positions.cast(dtypes.INT64),
            interleaved=int(self.interleaved),
            rotary_embedding_dim=self.rotary_embedding_dim,
        )


class IKVCacheUpdateLayer(ILayer):
    _kind = LayerType.KV_CACHE_UPDATE
    _most_inputs, _needs_explicit_batch = 4, True
    cache_mode = Attribute(member(KVCacheMode))
    update_form = Attribute(member(AttentionIOForm), _PADDED)
    update_lengths = _input(3)

    def _write(
        self,
        w: Writer,
        cache: Operand,
        update: Operand,
        starts: Operand,
        bounds: Operand | None = None,
    ) -> Operand:
        require(cache.rank == 4, f"{cache} is not [batch, heads, tokens, size]")
        cache, update = w.same_type(cache, update)
        starts = starts.cast(dtypes.INT64)
        if self.update_form == _PADDED:
            return w.op("TensorScatter", cache, update, starts, axis=2)
        tokens = _packed_tokens(w, update, bounds)
        places = starts.take(tokens.sequence) + tokens.place
        rows = w.op("Concat", tokens.sequence.unsqueeze(1), places.unsqueeze(1), axis=1)
        used = w.op("NonZero", tokens.place < tokens.length).squeeze(0)
        return w.op("ScatterND", cache.move(2, 1), rows.take(used), update.take(used)).move(1, 2)
