"""Launches a compiled kernel without Triton's argument binding and cache lookup, which take most of the host time.

The ordinary launch, `kernel[grid](...)`, picks a binary that is specialised to its arguments. Of an integer it knows
whether it is 1, divides by 16 and fits in 32 bits. Here the options and dtypes never change, so the binary of a first
launch serves every later one whose integers agree with it in those, and for which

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
def launch({parameters}):
    {addresses} = {data_ptrs}
    device = current_device()
    if ({address_bits}) & 15 or not device == {devices} or is_instrumented(){or_large_storage}:
        launch_ordinarily({parameters})
    elif binary := binaries.get(key := {key}):
        run, handle, metadata, _ = binary
        run(grid, 1, 1, current_stream(device), handle, metadata, None, None, None, {arguments})
    else:
        launch_and_keep(key, device, {parameters})
"""
_INTEGER_CLASS = "{0} == 1, {0} & 15 == 0, -2**31 <= {0} < 2**31"
_LARGEST_SMALL_STORAGE = 2**31 - 1

# What `_SOURCE` tests of a pointer, by Triton's back end and in Triton's words.
_TESTED_ATTRIBUTES = {
    "cuda": [("tt.divisibility", 16)],
    "hip": [("tt.divisibility", 16), ("tt.pointer_range", 32)],
}
_TESTED_OF_INTEGERS = [("tt.divisibility", 16)]


class UnknownLauncher(Exception):
    """This release of Triton launches kernels in a way that the direct launch does not reproduce."""


def bound_launch(
    function: Any, tensor_count: int, scalar_types: Sequence[type], options: Mapping[str, Any]
) -> Callable[..., None]:
    """`launch(*tensors, grid, *scalars)` does what `function[(grid,)](*tensors, *scalars, **options)` does.

    Each scalar must be of its type, which is int or float.
    """
    launch = _BoundLaunch(function, tensor_count, scalar_types, options)
    try:
        return launch.generated()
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
    def __init__(
        self, function: Any, tensor_count: int, scalar_types: Sequence[type], options: Mapping[str, Any]
    ) -> None:
        self._function, self._tensor_count, self._options = function, tensor_count, options
        self._scalar_types = scalar_types
        self._is_refused = False
        self._driver: Any = None
        self._tested_attributes: Sequence[tuple[str, int]] = ()
        self._binaries: dict[object, tuple[Any, ...]] = {}  # by the GPU and the classes of the integers

    def ordinarily(self, *args: Any) -> Any:
        """Returns Triton's `CompiledKernel`."""
        count = self._tensor_count
        return self._function[(args[count],)](*args[:count], *args[count + 1 :], **self._options)

    def generated(self) -> Callable[..., None]:
        """`_SOURCE` for these arguments. A loop over them would cost as much as the launch itself."""
        with TRITON_LOCK:  # offline compilation swaps the driver while it holds this
            self._driver = triton.runtime.driver.active
        backend = self._driver.get_current_target().backend
        self._tested_attributes = _TESTED_ATTRIBUTES[backend]
        _is_instrumented()  # raises now if a setting has moved

        tensors = [f"t{position}" for position in range(self._tensor_count)]
        addresses = [f"p{position}" for position in range(self._tensor_count)]
        scalars = {f"s{position}": kind for position, kind in enumerate(self._scalar_types)}
        classes = [_INTEGER_CLASS.format(name) for name, kind in scalars.items() if kind is int]
        large_storage = [f" or {tensor}.untyped_storage().nbytes() > {_LARGEST_SMALL_STORAGE}" for tensor in tensors]
        source = _SOURCE.format(
            parameters=", ".join([*tensors, "grid", *scalars]),
            key=f"({', '.join(['device', *classes])})",
            addresses=", ".join(addresses),
            data_ptrs=", ".join(f"{tensor}.data_ptr()" for tensor in tensors),
            address_bits=" | ".join(addresses),
            devices=" == ".join(f"{tensor}.get_device()" for tensor in tensors),
            or_large_storage="".join(large_storage) if backend == "hip" else "",
            arguments=", ".join([*addresses, *scalars]),
        )
        scope: dict[str, Any] = {
            "current_device": self._driver.get_current_device,
            "current_stream": self._driver.get_current_stream,
            "is_instrumented": _is_instrumented,
            "launch_ordinarily": self.ordinarily,
            "launch_and_keep": self._launch_and_keep,
            "binaries": self._binaries,
        }
        exec(compile(source, "<tgrad launch>", "exec"), scope)
        launch: Callable[..., None] = scope["launch"]
        return launch

    def _launch_and_keep(self, key: object, device: int, *args: Any) -> None:
        """An ordinary launch of tensors that passed the tests. Later ones with this key may go directly."""
        compiled = self.ordinarily(*args)
        if self._is_refused:
            return
        with TRITON_LOCK:
            if self._is_refused or key in self._binaries:
                return
            tensors, scalars = args[: self._tensor_count], args[self._tensor_count + 1 :]
            try:
                self._check_specialisation(compiled, scalars)
                self._check_calling_convention(compiled, self._driver.get_current_stream(device), tensors, scalars)
            except Exception as error:  # a changed Triton can fail in any way, and the ordinary launch still works
                self._is_refused = True
                _log_slow_launches(error)
                return
            # A bound method is quicker to call than its object. Triton unloads the binary when `compiled` is freed.
            self._binaries[key] = compiled.run.__call__, compiled.function, compiled.packed_metadata, compiled

    def _check_specialisation(self, compiled: Any, scalars: Sequence[float]) -> None:
        """The binary must assume nothing about an argument that goes untested."""
        source = compiled.src
        tested = [self._tested_attributes] * self._tensor_count
        tested += [_TESTED_OF_INTEGERS if kind is int else [] for kind in self._scalar_types]
        for (position,), attributes in source.attrs.items():
            if untested := [x for x in attributes if tuple(x) not in tested[position]]:
                raise UnknownLauncher(f"the kernel is specialised on {untested}")
        ones = [self._tensor_count + at for at, x in enumerate(scalars) if self._scalar_types[at] is int and x == 1]
        if any(position not in ones for (position,) in source.constants):
            raise UnknownLauncher("an argument is compiled into the kernel as a constant")

    def _check_calling_convention(
        self, compiled: Any, stream: int, tensors: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> None:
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
            self._function[empty_grid](*tensors, *scalars, **self._options)
        if len(calls) != 1:
            raise UnknownLauncher(f"an ordinary launch calls the launcher {len(calls)} times")

        args, keywords = calls[0]
        leading = (*empty_grid, stream, compiled.function, compiled.packed_metadata)
        hooks = (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
        trailing = (*hooks, *tensors, *scalars)
        # Between the two comes a description of the launch, which only the hooks read.
        same_leading = args[: len(leading)] == leading
        same_trailing = list(map(id, args[len(leading) + 1 :])) == list(map(id, trailing))
        if keywords or not same_leading or not same_trailing:
            raise UnknownLauncher("the launcher takes other arguments")

        addresses = [tensor.data_ptr() for tensor in tensors]
        run(*leading, None, None, None, *addresses, *scalars)  # raises if it needs tensors or hooks


def _log_slow_launches(error: Exception) -> None:
    logger.info("launching the ordinary, slower way with Triton %s: %r", triton.__version__, error)
