"""Traces a call that is under transforms as the call for one sample, without them.

The call first runs as it is, which finds its tensors and gives a result to fall back on. If that run changed nothing,
plain tensors take the place of the transforms' own, and the tracer runs the function again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.hooks import BackwardHook

from tgrad import torch_private
from tgrad.errors import Unsupported
from tgrad.frontend import schemas
from tgrad.frontend.blind_spots import BlindSpots
from tgrad.frontend.guards import Author, Guard, Unwatched, Watcher, file_author, user_line
from tgrad.frontend.guards.script import Line, Script
from tgrad.frontend.structure import Origins, Structure
from tgrad.frontend.symbolic import Profile, generalised
from tgrad.frontend.symbolic.substitution import Substitution
from tgrad.frontend.trace import Trace
from tgrad.frontend.tracer import Expected, Tracer
from tgrad.frontend.undo import Undo, bookmark

_USES_DUALS = (forward_ad.make_dual.__code__, forward_ad.unpack_dual.__code__)
_SETS_HOOK = (torch.Tensor.register_hook.__code__, BackwardHook.__init__.__code__)
_GETS_DATA = vars(torch.Tensor.__base__)["data"].__get__
_TELL_SAMPLE_APART = frozenset({"requires_grad", "is_grad_enabled"})


class EagerRun(torch_private.DispatchMode):
    """The call as it is. Its ops arrive here on the plain tensors beneath the transforms."""

    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self._draws, self.asks_about_autograd = Undo(), False
        self._written: set[int] = set()
        self._refusal: Unsupported | None = None
        self.watcher = watcher = Watcher(fn, args, kwargs, self._on_event)
        try:
            with contextlib.closing(watching := watcher.watching()), torch_private.restoring_modes(), self, watching:
                self.output = fn(*args, **kwargs)
        finally:
            watcher.on_frame = None
        self.side_effect = watcher.side_effect()
        for tensor in watcher.tensors():
            plain = torch_private.layers_of(tensor)[-1]
            if torch_private.has_bytes(plain) and torch_private.storage_id(plain) in self._written:
                self._refuse(f"it writes to `{watcher.name_of(tensor)}`")
        self.failure = watcher.problem or self._refusal

    def leaves(self) -> list[Any]:
        """Of its output, in the order of a trace's."""
        return Structure(
            self.output, Origins(self.watcher.knows, self.watcher.is_constant, lambda _: True, self.watcher.holder_of)
        ).leaves

    @contextlib.contextmanager
    def drawing_again(self) -> Iterator[None]:
        """Takes back this run's random numbers, unless the block fails and its result has to stand."""
        resume = bookmark(self._draws.generators)
        with torch_private.outside_transforms():
            self._draws()
        try:
            yield
        except BaseException:
            resume()
            raise

    def _refuse(self, cause: str, where: str | None = None) -> None:
        self._refusal = self._refusal or Unsupported(f"{cause} under a torch.func transform or forward-mode AD", where)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event == "call" and code in _USES_DUALS and not torch_private.is_in_torch_func(frame.f_back):
            self._refuse("it makes or unpacks a dual tensor", user_line(frame))
        elif (event == "call" and code in _SETS_HOOK) or (event == "c_call" and argument.__name__ == "retain_grad"):
            self._refuse("it watches a gradient", user_line(frame))
        elif event == "call" and not _TELL_SAMPLE_APART.isdisjoint(code.co_names):
            self.asks_about_autograd |= file_author(code.co_filename) is Author.USER

    def __torch_dispatch__(self, op: schemas.Op, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with Unwatched():  # an op's own Python code is not the function's
            written = (x for x, _ in schemas.written(op, args, kwargs) if torch_private.has_bytes(x))
            self._written.update(torch_private.storage_id(x) for x in written if x.numel())
            if op.namespace in ("c10d", "_c10d_functional"):
                self._refuse("it communicates with other processes")
            if schemas.is_random(op, args, kwargs):
                self._draws.before_draw(args, kwargs)
            return op(*args, **kwargs)


class _SampleWatcher(Watcher):
    """Its guards are for the transforms' tensors, whose shapes and strides are those of one sample."""

    visible: Mapping[int, bool]  # by the id of each stand-in, the `requires_grad` that its original shows

    def script(self, *, with_modes: bool = True) -> Script:
        script = super().script(with_modes=with_modes)
        stand_ins = (x for x in self.reached_tensors if id(x.obj) in self.visible)
        flags = {f"{x.var}.requires_grad": self.visible[id(x.obj)] for x in stand_ins}

        def replaced(line: Line) -> Line:
            return line._replace(code=line.now if flags[line.now] else f"not {line.now}", was=flags[line.now])

        script.lines = [replaced(x) if x.is_about_autograd and x.now in flags else x for x in script.lines]
        return script


class _SampleBlindSpots(BlindSpots):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == _GETS_DATA and args[0].requires_grad:
            self._recorder.fail(Unsupported("it reads `.data`, which hides a tensor from the innermost transform only"))
        return super().__torch_function__(func, types, args, kwargs)


class _SampleTracer(Tracer):
    blind_spots_type = _SampleBlindSpots

    def __init__(self, run: EagerRun, args: tuple[Any, ...], visible: Mapping[int, bool]) -> None:
        self._visible, self._in_forward_mode = visible, torch_private.in_dual_level()
        super().__init__(run.fn, args, run.kwargs)
        self.recorder.draws.in_kernels = False  # so that it draws what eager does, in each of vmap's modes

    def _new_watcher(self) -> Watcher:
        watcher = _SampleWatcher(self.fn, self.args, self.kwargs, self._on_event)
        watcher.visible = self._visible
        return watcher

    def _before_effect(self, op: schemas.Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Tangents pass through what runs with grad mode off, where gradients stop. A graph has one derivative."""
        is_unrecorded = self._in_forward_mode and not torch.is_grad_enabled() and op is not schemas.aten.detach.default
        if is_unrecorded and any(x.requires_grad for x in schemas.tensors_in((args, kwargs))):
            raise Unsupported("it turns grad mode off, or applies a custom Function, in forward mode")
        if self._in_forward_mode and op is schemas.aten.embedding.default and id(args[0]) in self._visible:
            padding, by_frequency = args[2] if len(args) > 2 else -1, any(args[3:4])
            if args[0].requires_grad and (padding >= 0 or by_frequency):
                raise Unsupported("it uses an embedding whose gradient is not its derivative, in forward mode")
        super()._before_effect(op, args, kwargs)

    def undone_run(self) -> list[Expected]:
        """Raises Unsupported."""
        try:
            self.run()
            if self.failure is not None:
                raise self.failure
        except BaseException:
            self.take_back()
            raise
        expected, trace = self.rewind(), self.trace
        if trace.writes or trace.effects or trace.made_to_require_grad or trace.differentiated_inputs:
            raise Unsupported("it changes its inputs or differentiates by them, under a transform")
        if trace.has_hooks:
            raise Unsupported("it watches a gradient under a transform")
        if trace.backward_states:
            raise Unsupported("it applies a custom Function under torch.func")
        return expected


def grad_mode_for_trace() -> contextlib.AbstractContextManager[Any]:
    """And for its guard. Tangents flow in either mode."""
    return torch.enable_grad() if torch_private.in_dual_level() else contextlib.nullcontext()


def traces_of_sample(run: EagerRun, profile: Profile | None) -> list[tuple[Trace, Guard]]:
    """A symbolic one if `profile` has seen sizes or numbers change, and then the plain one. Raises Unsupported."""
    in_forward_mode = torch_private.in_dual_level()
    if in_forward_mode and torch.is_inference_mode_enabled():
        raise Unsupported("it is called in forward mode and in inference mode")
    is_hidden, visible = in_forward_mode and not torch.is_grad_enabled(), {}
    substitution = Substitution(run.args, run.watcher.places)
    with torch_private.outside_transforms(), grad_mode_for_trace(), contextlib.closing(substitution), substitution:
        for tensor in run.watcher.tensors():
            layers = torch_private.wrapping_of(tensor)
            if len(torch_private.layers_of(tensor)) > 1 or layers[-1].may_be_dual:
                if not substitution.can_replace(tensor):
                    raise Unsupported(f"tgrad cannot put one sample in the place of `{run.watcher.name_of(tensor)}`")
                substitution.replace(tensor, stand_in := _stand_in(tensor, layers))
                visible[id(stand_in)] = tensor.requires_grad
                is_hidden |= stand_in.requires_grad != tensor.requires_grad
        if is_hidden and run.asks_about_autograd:
            raise Unsupported("it asks about `requires_grad` or the grad mode, which a transform hides")
        tracer = _SampleTracer(run, substitution.args, visible)
        expected = tracer.undone_run()
        symbolic = None if profile is None else generalised(tracer, expected, profile)
        plain = tracer.trace, tracer.watcher.guard(tracer.externals)
    # A late symbol would have one value for all the members of a batch.
    return [plain] if symbolic is None or symbolic[0].graph.late_symbols else [symbolic, plain]


def _stand_in(tensor: torch.Tensor, layers: Sequence[torch_private.Layer]) -> torch.Tensor:
    """The first member of every batch. It requires grad if some transform, or plain autograd, may want a derivative."""
    whole, batches = torch_private.all_samples(tensor)
    if 0 in whole.shape[:batches]:
        raise Unsupported("it is called on an empty batch")
    sample = whole[(0,) * batches].detach()
    if sample.is_floating_point() or sample.is_complex():
        sample.requires_grad_(any(layer.requires_grad or layer.may_be_dual for layer in layers))
    vars(sample).update(vars(tensor))
    return sample
