"""Works through a large array in slabs, so that no step needs memory in proportion to it."""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import numpy as np

from glassrt.support import progress

Box: TypeAlias = tuple[slice, ...]  # for each axis a start and a stop, both inside the array
T = TypeVar("T")
U = TypeVar("U")

SLAB_ELEMENTS = 1 << 20
_STRIP = 64  # columns
_MOST_THREADS = 8  # each holds a few slabs


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def boxes(array: np.ndarray) -> Iterator[Box]:
    """They follow each other in row-major order. A LazyArray may ask for smaller ones."""
    shape, most = array.shape, max(1, SLAB_ELEMENTS // getattr(array, "spread", 1))
    if math.prod(shape) <= most:
        yield from [whole_box(shape)] if math.prod(shape) else []
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= most)
    step, rest = most // math.prod(shape[axis + 1 :]), whole_box(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        lead = tuple(slice(i, i + 1) for i in outer)
        for start in range(0, shape[axis], step):
            yield (*lead, slice(start, min(start + step, shape[axis])), *rest)


def map_slabs(function: Callable[[Box, np.ndarray], T], array: np.ndarray) -> Iterator[T]:
    """Calls it with each box of an array or a LazyArray, and with the elements there."""
    found = list(boxes(array))
    results = in_threads(lambda box: function(box, np.asarray(array[box])), found)
    for box, result in zip(found, results):
        progress.advance(math.prod(shape_of(box)) * array.dtype.itemsize)
        yield result


def flattened(slab: np.ndarray) -> np.ndarray:
    """NumPy transposes an element at a time. Doing so within the cache is up to 8 times faster."""
    if slab.ndim < 2 or slab.shape[-1] <= _STRIP or slab.strides[-1] == slab.itemsize:
        return slab.ravel()
    compact = slab if slab.flags.f_contiguous else slab.copy("K")
    result = np.empty(slab.shape, slab.dtype)
    width = max(_STRIP, _STRIP**2 * slab.shape[-1] // slab.size)
    for start in range(0, slab.shape[-1], width):
        result[..., start : start + width] = compact[..., start : start + width]
    return result.ravel()


def slabs(array: np.ndarray) -> Iterator[np.ndarray]:
    """Its elements in row-major order, as flat and dense pieces."""
    return map_slabs(lambda _, slab: flattened(slab), array)


def slabs_of_all(
    arrays: Sequence[np.ndarray], addresses: Sequence[int]
) -> Iterator[tuple[int, np.ndarray]]:
    """Each slab with its address, given each array's. Small arrays overlap in time too."""

    def placed(item: tuple[int, Box]) -> tuple[int, np.ndarray]:
        array, address, box = arrays[item[0]], addresses[item[0]], item[1]
        first = sum(part.start * math.prod(array.shape[a + 1 :]) for a, part in enumerate(box))
        return address + first * array.dtype.itemsize, flattened(np.asarray(array[box]))

    items = [(n, box) for n, x in enumerate(arrays) for box in boxes(x)]
    for address, slab in in_threads(placed, items):
        progress.advance(slab.nbytes)
        yield address, slab


def any_in(array: np.ndarray, test: Callable[[np.ndarray], np.ndarray]) -> bool:
    return any(map_slabs(lambda _, slab: test(slab).any(), array))


def in_threads(function: Callable[[T], U], items: Sequence[T]) -> Iterable[U]:
    """In order, and only a few ahead of the reader. NumPy works outside Python's lock."""
    if len(items) <= 1 or not threading.main_thread().is_alive():  # no pool starts in `atexit`
        yield from map(function, items)
        return
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
