"""Runs engines on PyTorch's tensors: as a backend of torch.compile, or called like a module."""
