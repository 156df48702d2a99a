"""Launches a compiled kernel without Triton's argument binding and cache lookup, which take most of the host time.

The ordinary launch, `kernel[grid](...)`, picks a binary that is specialised to its arguments. Here the grid, scalars,
options and dtypes never change, so the binary of the first launch serves every later one for which

- each address divides by 16, and on ROCm each storage is under 2 GB;
- each tensor is on the current GPU, and that is the GPU that the binary was loaded on;
- no profiler or debugger has hooked into Triton.

Any other call is launched the ordinary way. So is every call, if Triton's internals are not as expected.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tgrad.kernels.triton.private.patching import TRITON_LOCK, patched

logger = logging.getLogger("tgrad")

# Passing addresses in place of tensors also spares the launcher a driver call for each, which the device test replaces.
_SOURCE = """\
def launch({tensors}):
    {addresses} = {data_ptrs}
    device = current_device()
    if ({address_bits}) & 15 or not device == {devices} or is_instrumented(){or_large_storage}:
        launch_ordinarily({tensors})
    elif device == loaded_on:
        run({grid}, 1, 1, current_stream(device), handle, metadata, None, None, None, {arguments})
    else:
        launch_and_keep(device, {tensors})
"""
_LARGEST_SMALL_STORAGE = 2**31 - 1

# What `_SOURCE` tests of a pointer, by Triton's back end and in Triton's words.
_TESTED_ATTRIBUTES = {
    "cuda": [("tt.divisibility", 16)],
    "hip": [("tt.divisibility", 16), ("tt.pointer_range", 32)],
}


class UnknownLauncher(Exception):
    """This release of Triton launches kernels in a way that the direct launch does not reproduce."""


def bound_launch(
    function: Any, grid: int, tensor_count: int, scalars: Sequence[float], options: Mapping[str, Any]
) -> Callable[..., None]:
    """A function of the tensors that does what `function[(grid,)](*tensors, *scalars, **options)` does."""
    launch = _BoundLaunch(function, grid, scalars, options)
    try:
        return launch.generated(tensor_count)
    except (AttributeError, KeyError) as error:
        _log_slow_launches(error)
        return launch.ordinarily


def _is_instrumented() -> bool:
    """Whether Triton would call a hook at a launch, or would pick a binary that is built for debugging or profiling."""
    runtime = triton.knobs.runtime
    on_enter, on_exit = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(
        getattr(on_enter, "calls", on_enter)  # a hook is a chain of calls, or else a plain function or None
        or getattr(on_exit, "calls", on_exit)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or triton.knobs.compilation.instrumentation_mode
    )


class _BoundLaunch:
    def __init__(self, function: Any, grid: int, scalars: Sequence[float], options: Mapping[str, Any]) -> None:
        self._function, self._grid, self._scalars, self._options = function, grid, tuple(scalars), options
        self._is_decided = False
        self._driver: Any = None
        self._tested_attributes: Sequence[tuple[str, int]] = ()
        self._globals: dict[str, Any] = {}  # of the generated function

    def ordinarily(self, *tensors: torch.Tensor) -> Any:
        """Returns Triton's `CompiledKernel`."""
        return self._function[(self._grid,)](*tensors, *self._scalars, **self._options)

    def generated(self, tensor_count: int) -> Callable[..., None]:
        """`_SOURCE` for this many tensors. A loop over them would cost as much as the launch itself."""
        with TRITON_LOCK:  # offline compilation swaps the driver while it holds this
            self._driver = triton.runtime.driver.active
        backend = self._driver.get_current_target().backend
        self._tested_attributes = _TESTED_ATTRIBUTES[backend]
        _is_instrumented()  # raises now if a setting has moved

        tensors = [f"t{position}" for position in range(tensor_count)]
        addresses = [f"p{position}" for position in range(tensor_count)]
        scalars = {f"s{position}": scalar for position, scalar in enumerate(self._scalars)}
        large_storage = [f" or {tensor}.untyped_storage().nbytes() > {_LARGEST_SMALL_STORAGE}" for tensor in tensors]
        source = _SOURCE.format(
            grid=self._grid,
            tensors=", ".join(tensors),
            addresses=", ".join(addresses),
            data_ptrs=", ".join(f"{tensor}.data_ptr()" for tensor in tensors),
            address_bits=" | ".join(addresses),
            devices=" == ".join(f"{tensor}.get_device()" for tensor in tensors),
            or_large_storage="".join(large_storage) if backend == "hip" else "",
            arguments=", ".join([*addresses, *scalars]),
        )
        self._globals.update(
            scalars,
            current_device=self._driver.get_current_device,
            current_stream=self._driver.get_current_stream,
            is_instrumented=_is_instrumented,
            launch_ordinarily=self.ordinarily,
            launch_and_keep=self._launch_and_keep,
            loaded_on=None,
        )
        exec(compile(source, "<tgrad launch>", "exec"), self._globals)
        launch: Callable[..., None] = self._globals["launch"]
        return launch

    def _launch_and_keep(self, device: int, *tensors: torch.Tensor) -> None:
        """An ordinary launch of tensors that passed the tests. The first one decides whether later ones go directly."""
        compiled = self.ordinarily(*tensors)
        if self._is_decided:
            return
        with TRITON_LOCK:
            if self._is_decided:
                return
            self._is_decided = True
            try:
                self._check_specialisation(compiled, len(tensors))
                self._check_calling_convention(compiled, self._driver.get_current_stream(device), tensors)
            except Exception as error:  # a changed Triton can fail in any way, and the ordinary launch still works
                _log_slow_launches(error)
                return
            self._globals.update(
                compiled=compiled,  # Triton unloads the binary when this is freed
                run=compiled.run.__call__,  # a bound method is quicker to call than its object
                handle=compiled.function,
                metadata=compiled.packed_metadata,
            )
            self._globals["loaded_on"] = device  # last, because other threads launch directly once they see it

    def _check_specialisation(self, compiled: Any, tensor_count: int) -> None:
        """The binary must assume nothing about a tensor that goes untested."""
        source = compiled.src
        for (position,), attributes in source.attrs.items():
            untested = [x for x in attributes if tuple(x) not in self._tested_attributes]
            if position < tensor_count and untested:
                raise UnknownLauncher(f"the kernel is specialised on {untested}")
        if any(position < tensor_count for (position,) in source.constants):
            raise UnknownLauncher("a tensor is compiled into the kernel as a constant")

    def _check_calling_convention(self, compiled: Any, stream: int, tensors: Sequence[torch.Tensor]) -> None:
        """Compares a direct launch with an ordinary one. Both have an empty grid, so no kernel runs."""
        run, thread, calls = compiled.run, threading.get_ident(), []
        if run is not compiled._run:
            raise UnknownLauncher("`CompiledKernel.run` is not the launcher itself")

        def recording_run(*args: Any, **keywords: Any) -> Any:
            if threading.get_ident() == thread:
                calls.append((args, keywords))
            return run(*args, **keywords)

        empty_grid = (0, 2, 3)  # unequal sizes, so that their order shows
        with patched({(compiled, "_run"): recording_run}):
            self._function[empty_grid](*tensors, *self._scalars, **self._options)
        if len(calls) != 1:
            raise UnknownLauncher(f"an ordinary launch calls the launcher {len(calls)} times")

        args, keywords = calls[0]
        leading = (*empty_grid, stream, compiled.function, compiled.packed_metadata)
        hooks = (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
        trailing = (*hooks, *tensors, *self._scalars)
        # Between the two comes a description of the launch, which only the hooks read.
        same_leading = args[: len(leading)] == leading
        same_trailing = list(map(id, args[len(leading) + 1 :])) == list(map(id, trailing))
        if keywords or not same_leading or not same_trailing:
            raise UnknownLauncher("the launcher takes other arguments")

        addresses = [tensor.data_ptr() for tensor in tensors]
        run(*leading, None, None, None, *addresses, *self._scalars)  # raises if it needs tensors or hooks


def _log_slow_launches(error: Exception) -> None:
    logger.info("launching the ordinary, slower way with Triton %s: %r", triton.__version__, error)
