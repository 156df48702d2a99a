"""The parts of Triton that a run on a GPU needs and that any release may change.

Only this folder and `without_gpu` use Triton's internals.
tests/kernels/triton/test_triton_private.py lists the names that they use.
"""
