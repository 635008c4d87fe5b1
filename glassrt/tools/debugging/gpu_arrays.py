"""A debug run happens in another process, so a caller's GPU arrays go there through the host."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from glassrt.runtime.cuda.arrays import DeviceArray, scatter_from, to_host
from glassrt.runtime.cuda.contexts import current
from glassrt.runtime.cuda.device import CudaDevice
from glassrt.runtime.cuda.streams import is_capturing
from glassrt.runtime.device_arrays import DeviceView
from glassrt.support.errors import GlassError


def refuse_capture(stream: int, gpu: int) -> None:
    with current(gpu):
        if is_capturing(stream):
            raise GlassError("a debug run cannot be part of a capture")


def download(arrays: Sequence[Any], gpu: int) -> list[np.ndarray]:
    return [x if isinstance(x, np.ndarray) else to_host(x, gpu, wait_for_all=True) for x in arrays]


def upload(arrays: Sequence[np.ndarray], gpu: int) -> list[DeviceArray]:
    results = [DeviceArray(gpu, array.dtype, array.shape) for array in arrays]
    with contextlib.closing(CudaDevice(gpu)) as device:
        for result, array in zip(results, arrays):
            device.upload(result.address, array)
        device.execute([])
    return results


def upload_into(views: Sequence[DeviceView], arrays: Sequence[np.ndarray], gpu: int) -> None:
    """A result smaller than its array, as data-dependent ones are, fills it from the start."""
    with contextlib.closing(CudaDevice(gpu)) as device:
        for view, array in zip(views, arrays):
            if view.contiguous:
                device.upload(view.address, array)
            else:
                (dense,) = upload([array], gpu)
                device.execute([scatter_from("an output", dense.address, view)])
        device.execute([])
