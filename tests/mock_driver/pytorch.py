"""Lets PyTorch's CPU build stand in for its CUDA build, on a mock card."""

import contextlib
import types
from unittest import mock

import torch

from glassrt.api.pytorch import runner
from glassrt.runtime.cuda.launcher import AddressLauncher


@contextlib.contextmanager
def tensors_on(card):
    """Gives the current stream, to set. A tensor has to outlive the work that uses it."""
    current, real_launch = types.SimpleNamespace(stream=0), AddressLauncher.launch

    def launch(launcher, addresses, stream):
        for view in launcher._views(addresses):
            card._held["allocation"][view.address] = range(view.size * view.dtype.itemsize)
        real_launch(launcher, addresses, stream)

    with (
        mock.patch.object(runner, "gpu_device", lambda number: torch.device("cpu")),
        mock.patch.object(runner, "current_stream", lambda number: current.stream),
        mock.patch.object(AddressLauncher, "launch", launch),
    ):
        yield current
