"""The heavy models in PyTorch with the zoo's weights, for right answers in seconds on a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn

from zoo import architectures, zoo


def module(name: str, device: str, dtype: torch.dtype) -> nn.Module:
    """Return the module that the model was exported from, with the weights of `zoo.make`."""
    origin = zoo.manifest()[name]["origin"]
    net = architectures.empty(origin["architecture"], origin["sizes"], device, dtype)
    parameters = dict(net.named_parameters())
    for key, values, transposed in zoo.parameters(name):
        tensor = torch.from_numpy(values).to(device)
        parameter = parameters.pop(key)
        parameter.copy_((tensor.T if transposed else tensor).reshape(parameter.shape))
    if parameters:
        raise ValueError(f"{name} has no weights for {list(parameters)}")
    return net


def answers(name: str, feed: dict[str, np.ndarray], device: str) -> dict[str, np.ndarray]:
    """Return the outputs, computed in FP32 throughout."""
    tensors = [torch.from_numpy(array).to(device) for array in feed.values()]
    tensors = [x.float() if x.is_floating_point() else x for x in tensors]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = module(name, device, torch.float32)(*tensors)
    names = zoo.manifest()[name]["outputs"]
    return {key: output.cpu().numpy() for key, output in zip(names, outputs, strict=True)}
