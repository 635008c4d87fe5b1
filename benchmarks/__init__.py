"""Speed measurements. They need a GPU and PyTorch; see docs/performance.md."""
