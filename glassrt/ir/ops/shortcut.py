"""A convolution together with the 1x1 convolution of a shortcut, as one sum."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from glassrt import symbolic as sym
from glassrt.ir.graph import TensorType, Value
from glassrt.ir.ops.linear import Conv, MatMul
from glassrt.ir.reader import Element, Reader
from glassrt.symbolic import Dim, Shape
from glassrt.symbolic.indexing import Index, Within, unravel


@dataclass(frozen=True, kw_only=True)
class ConvWithShortcut(Conv):
    """The window sees only the first `channels` of x. The others count at the result's own pixel.

    A row of w[filters, k] holds the window's weights, and then theirs. The image keeps its size.
    """

    window: tuple[int, ...]
    channels: int

    @property
    def name(self) -> str:
        return "conv"

    @property
    def window_terms(self) -> Dim:
        return sym.product(self.window) * self.channels

    def kernel(self, w: Value) -> Shape:
        return self.window

    def infer(self, x: Value, w: Value) -> TensorType:
        return TensorType(x.dtype, (*x.shape[:-1], w.shape[0]))

    def evaluate(self, x: np.ndarray, w: np.ndarray) -> np.ndarray:
        image, shortcut = np.split(x, [self.channels], -1)
        filters, rest = np.split(w, [sym.hint(self.window_terms)], -1)
        plain = Conv(self.strides, self.dilations, self.before, self.after)
        windowed = plain.evaluate(image, filters.reshape(len(w), *self.window, self.channels))
        return windowed + MatMul().evaluate(shortcut, rest)

    def left(self, reader: Reader, x: Value, w: Value, at: Index, *when: Within) -> Element:
        _, pixel, k = at
        position, terms = unravel(pixel, x.shape[:-1]), self.window_terms
        in_window, beyond = Within(k, 0, terms), Within(k, terms, w.shape[1])

        def windowed(*also: Within) -> Element:
            *tap, channel = unravel(k, (*self.window, self.channels))
            return self.tapped(reader, x, (*position, channel), tap, *when, *also)

        def shortcut(*also: Within) -> Element:
            return reader.read(x, (*position, k - terms + self.channels), *when, *also)

        if sym.provably_le(terms, k):
            return shortcut()
        if sym.provably_le(k + 1, terms):
            return windowed()
        first, second = windowed(in_window), shortcut(beyond)
        here = reader.holds(in_window)
        return first if here is None else reader.call("where", x.dtype, here, first, second)
