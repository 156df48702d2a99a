"""Sets a back end up for fuzzing: shrunk thresholds, poisoned buffers, and audited Triton launches."""

import contextlib
import dataclasses
import importlib
import os
from unittest import mock

import torch

from tests.fuzz.reference import ReferenceRenderer
from tgrad import policy
from tgrad.kernels import arguments
from tgrad.kernels.kernel import Kernel
from tgrad.runtime import backends

BACKENDS = ("interpreter", "planner", "c", "triton")

SETTINGS = {
    "fewest_rounds": [4],
    "replayed_state_bytes": [0],
    "loop_weight_elements": [0],
    "inlined_ops": [0, 2, 6],
    "inlined_ops_of_large_value": [1, 8],
    "shifted_work": [0, 0, 8],
    "shortest_shuffled_axis": [1],
    "sliver_share": [1, 2],
    "launch_elements": [1],
    "kernel_reads": [3, 99],
    "most_pieces": [1, 3, 6],
    "held_bytes": [0],
    "fewest_batched": [2],
    "widely_shared": [2],
    "concat_operands": [1, 2],
    "thin_multiplications": [1],
    "implicit_side": [2, 2, 4],  # and a matrix of any size is large beside its operands
    "in_place_chain": [0, 0, 1],  # and any write into part of a tensor counts as small
    "kernels.c.tiling._TILE_WORK": [16, 256],
    "kernels.c.tiling._ELEMENTS_PER_PARTIAL": [16],
    "kernels.c.tiling._FIRST_CACHE": [64],
    "kernels.c.tiling._SECOND_CACHE": [64, 1024],
    "kernels.c.tiling._PREFETCHED_BYTES": [0],
    "kernels.c.tiling._STREAMED_BYTES": [0],
    "kernels.c.tiling._SHORTEST_RUN": [1],
    "kernels.c.sweeps._LINE_BYTES": [64],
    "kernels.c.sweeps._FEWEST_ROWS": [1],
    "kernels.triton.sweep_tiling._FEWEST_STEPS": [1],
    "kernels.c.lookahead._SMALLEST_TABLE": [0],
    "short_axes": [1],  # the C back end joins a short innermost axis to the next, whatever the size
    "kernels.triton.tiling._UNSPLIT_STEPS": [0, 2],
    "kernels.triton.stencils._FEWEST_POINTS": [1],
    "own_products": [1],  # the C back end multiplies matrices itself, whatever their size and the CPU
    "chunk_bytes": [64, 512],
    "longest_lone_row": [8, 64],
    "register_bytes": [16, 32],  # of the C back end's vectors
    "registers": [1, 1, 1024, 4096],  # of a tiny GPU, on which small tensors take many blocks
    "wide_offsets": [1],  # as if a tensor had more than 2**31 elements
    "variable_numbers": [1],  # as if every size and coefficient differed between the launches of a program
}
"""Values that take small tensors down the paths of large ones. Each is of the Policy, a constant, or made up here."""

_TINY_GPU = {"processors": 2, "warp_size": 16, "threads": 16, "vectors": 1, "row_elements": 4}
_TINY_GPU |= {"resident_threads": 64, "resident_row_threads": 64}
_TINY_GPU |= {"looped_threads": 16, "column_bytes": 32}


def owner_of(name):
    module, _, constant = name.rpartition(".")
    return importlib.import_module(f"tgrad.{module}"), constant


def _constants(settings):
    constants = {name: value for name, value in settings.items() if "." in name}
    if "ASAN_OPTIONS" in os.environ:  # it sees an overrun only between allocations
        constants["runtime.workspace._LARGEST_BUFFER"] = -1
    if "register_bytes" in settings:
        constants["kernels.c.backend.vector_bytes"] = lambda: settings["register_bytes"]
    if "short_axes" in settings:
        constants |= {"kernels.c.short_axes._FEWEST_ELEMENTS": 1, "kernels.c.short_axes.LONG_REUSE": 1}
    if "own_products" in settings:
        products = {"_FEWEST_MULTIPLICATIONS": 1, "_SHORTEST_SIDE": 1, "library_is_slow": lambda: True}
        constants |= {f"kernels.c.products.{name}": value for name, value in products.items()}
    return constants


def _policy(settings):
    changes = {name: value for name, value in settings.items() if hasattr(policy.Policy, name)}
    if "chunk_bytes" in settings:
        changes |= {"fewest_chunks": 2, "most_chunks": 3, "chunked_widening": 1, "small_share": 2}
        changes |= {"gpu_processors": 2, "gpu_tile": 2, "gpu_chunk_rows": 1}
    if "implicit_side" in settings:
        changes |= {"implicit_elements": 1, "implicit_widening": 0, "tensor_core_widening": 0}
    if "replayed_state_bytes" in settings:
        changes |= {"replayed_state_ratio": 0, "folded_rows": 2, "fewest_stacked_rounds": 4}
    if "in_place_chain" in settings:
        changes |= {"in_place_bytes": 1, "in_place_share": 0}
    return policy.Policy(verify=True, **changes)


def _adjusted(renderer, backend, settings):
    if "longest_lone_row" in settings and renderer is not None:
        renderer.limits = renderer.limits._replace(enough_rows=4, longest_lone_row=settings["longest_lone_row"])
    if "fewest_rounds" in settings and backend in ("c", "triton"):  # so that small loops have several blocks
        blocks = renderer.limits.loop_blocks._replace(wanted=16, least=4)
        renderer.limits = renderer.limits._replace(loop_blocks=blocks)
    if "registers" in settings and backend == "triton":
        known = {name: value for name, value in _TINY_GPU.items() if hasattr(renderer.device, name)}
        renderer.device = dataclasses.replace(renderer.device, registers=settings["registers"], **known)
    return renderer


def _poisoned(*args, allocate=torch.empty_strided, **options):
    """Fresh memory often still holds eager's result, which would hide a missing store."""
    return allocate(*args, **options).fill_(99)


@contextlib.contextmanager
def prepared(backend, settings):
    """Gives the name to pass to tgrad.jit. "planner" is the real planner with the reference evaluation of kernels."""
    choose = backends._renderer

    def renderer(name, device, autotune):
        if name == "interpreter":
            return None
        return _adjusted(
            ReferenceRenderer() if backend == "planner" else choose(name, device, autotune), backend, settings
        )

    with contextlib.ExitStack() as stack:
        for name, value in _constants(settings).items():
            if hasattr(*owner_of(name)):
                stack.enter_context(mock.patch.object(*owner_of(name), value))
        if "wide_offsets" in settings:
            stack.enter_context(mock.patch.object(Kernel, "needs_wide_offsets", True))
        if "variable_numbers" in settings:
            stack.enter_context(mock.patch.object(arguments, "_varies", lambda numbers: True))
        stack.enter_context(mock.patch.object(policy, "DEFAULT", _policy(settings)))
        stack.enter_context(mock.patch.object(backends, "_renderer", renderer))
        stack.enter_context(mock.patch.object(torch, "empty_strided", _poisoned))
        yield "c" if backend == "planner" else backend


@contextlib.contextmanager
def audited(target=None):
    """Checks the bounds and races of each emulated Triton launch, and with a target compiles it for that GPU too."""
    from tgrad.kernels.triton import backend
    from tgrad.kernels.triton.without_gpu import audit, offline

    emulate = backend.emulate

    def checked(run, *args, **options):
        if target:
            with offline.compiling(target):
                run(*args, **options)
        with audit.auditing():
            emulate(run, *args, **options)

    with mock.patch.object(backend, "emulate", checked):
        yield
