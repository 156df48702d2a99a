"""Races tgrad against eager PyTorch, torch.compile and Liger-Kernel: `python -m benchmarks.race`."""
