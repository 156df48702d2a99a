"""Runs, checks and compiles Triton kernels on a machine that has no GPU.

| module | job |
| --- | --- |
| `emulation` | runs kernels on CPU tensors |
| `audit` | checks emulated launches for races and out-of-bounds accesses |
| `offline` | compiles kernels for a named GPU, and reports their registers and shared memory |

`emulation` and `offline` patch Triton's internals. A launch on a GPU imports nothing from here.
"""
