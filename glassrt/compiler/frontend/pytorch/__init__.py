"""Turns PyTorch's models into ONNX, with PyTorch's own exporter. Only the modules import torch."""

import sys


def is_pytorch_model(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
