"""Gives the results of one forward program an autograd node for each stage.

A last stage, whose outputs feed no other, also has an edge to one more node, the root. If nobody looks at the tensors
before it, it and the stages that it depends on run no programs of their own. They leave their cotangents and saved
tensors to the root, which runs one program for them all. The root is the oldest node, so the engine takes it last.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tgrad import torch_private
from tgrad.autodiff import stages
from tgrad.autodiff.custom_rules import has_nonlinear_rule
from tgrad.autodiff.differentiable import Cut, Forward, Part
from tgrad.frontend.cuts import blank
from tgrad.frontend.values import as_real
from tgrad.ir import Node, size
from tgrad.runtime.autograd_node import Gradients, explain_error

Tensors = Sequence[torch.Tensor]


class Passes(Protocol):
    """The backward passes of one part of a graph."""

    saved: Sequence[Node]

    def run(self, given: list[Any], sizes: Any, ctx: Any = None) -> Gradients: ...


class Staging(NamedTuple):
    """How the stages of one call may run. A checkpoint's replay must repeat it."""

    may_fuse: bool = True
    buckets: tuple[int, ...] = ()  # the sizes of DDP's, in bytes


class _Plan(NamedTuple):
    """A stage, with the place of each of its tensors among a call's `values`.

    Those are the program's inputs and outputs, a place for each cut, and the hidden outputs of the stages so far.
    """

    stage: stages.Stage
    passes: Passes
    inputs: Sequence[int]
    outputs: Sequence[int | Node]  # a node for a cut whose value is not in memory
    saved: Sequence[int]  # with ~n for its own output n, here and below
    edges: Sequence[int]
    fused: Sequence[int]  # for a last stage that has an edge to the root: it, after all stages that it depends on


class _Pass:
    """What the stages leave to the root in one backward pass."""

    def __init__(self) -> None:
        self.claimed: set[int] = set()
        self.left: dict[int, tuple[Tensors, Sequence[torch.Tensor | None]]] = {}  # saved tensors and cotangents

    def __call__(self) -> None:
        """The engine holds it as a callback, and so drops it when the pass ends, however that does."""


class _Call:
    """What the nodes of one call share."""

    def __init__(self, staged: Staged, has_root: bool) -> None:
        self.staged, self.has_root, self.sizes = staged, has_root, size.values.get()
        self.passes: dict[int, weakref.ref[_Pass]] = {}  # by the engine's number for each
        self.nodes: list[Callable[[], Any]] = []  # of the stages
        self.results: list[Sequence[weakref.ref[torch.Tensor]]] = []  # those of each stage that are cuts

    def is_watched(self, positions: Sequence[int]) -> bool:
        """Whether the running pass has to take these stages one by one."""
        nodes = [self.nodes[position]() for position in positions]
        if any(node is None or node.has_hooks for node in nodes):
            return True
        results = (result() for position in positions for result in self.results[position])
        if any(x is not None and x.retains_grad for x in results):
            return True
        if torch_private.is_whole_backward():
            return False
        if (named := torch_private.named_inputs()) is None or not all(map(torch_private.will_run, nodes)):
            return True
        return any((x.grad_fn if isinstance(x, torch.Tensor) else x.node) in nodes for x in named)


class Staged:
    def __init__(self, forward: Forward, passes_for: Callable[[Part], Passes], cuts: Collection[Node] = ()) -> None:
        self._forward, self._passes_for = forward, passes_for
        found, self._cuts = stages.split(forward, cuts)
        self._first_output = len(forward.graph.inputs)
        self._first_cut = self._first_output + len(forward.graph.outputs)
        self._plans = self._planned(found)
        self._fused: dict[tuple[int, ...], Passes] = {}
        self._has_root = len({position for plan in self._plans for position in plan.fused}) > 1
        rooted = {x.result for plan in self._plans if plan.fused for x in plan.stage.outputs}
        reached = [inputs for inputs, results in forward.groups.items() if not rooted.isdisjoint(results)]
        self.always_reached = frozenset.intersection(*reached) if reached else frozenset[int]()
        """The inputs that every backward pass which gets to the root would reach in eager too."""

    def _planned(self, found: Sequence[stages.Stage]) -> list[_Plan]:
        forward, first = self._forward, self._first_output
        places = dict(zip(forward.saved, forward.places, strict=True))
        slots = {x: at for at, x in enumerate(forward.graph.inputs)}
        slots |= {cut.node: at for at, cut in enumerate(self._cuts, self._first_cut)}
        pairs = ((stage, x) for stage in found for x in stage.hidden)
        hidden = {pair: at for at, pair in enumerate(pairs, self._first_cut + len(self._cuts))}
        plans = []
        for stage, fused in zip(found, _fused_with(found, self._cuts), strict=True):
            outputs: list[int | Node] = [x.node if x.result is None else first + x.result for x in stage.outputs]
            own_edges = slots | {x.node: ~at for at, x in enumerate(stage.outputs) if x.node not in stage.inputs}
            own = {x: ~at for at, x in enumerate(stage.hidden, len(outputs))}
            held = {x: own[x] if holder is stage else hidden[holder, x] for x, holder in stage.holders.items()}
            plan = _Plan(
                stage,
                self._passes_for(stages.part_of(forward, stage)),
                [slots[x] for x in stage.inputs],
                outputs + [places[x] for x in stage.hidden],
                [held.get(x, places[x]) for x in stage.saved],
                [own_edges[cut] for cut in stage.edges.values()],
                fused,
            )
            plans.append(plan)
        return plans

    def attach(self, inputs: Tensors, computed: Tensors, *, may_fuse: bool) -> list[torch.Tensor]:
        """The results, and after them the tensors of the source's cuts."""
        source, first_cut = self._forward.source, self._first_cut
        call = _Call(self, may_fuse and self._has_root and any(x.requires_grad for x in inputs))
        root = _attach_root(*inputs, (call, computed[0].device)) if call.has_root else None
        values: list[Any] = [*inputs, *computed, *[None] * len(self._cuts)]
        results = list(computed[: len(source.results)])
        for position, plan in enumerate(self._plans):
            operands = [values[at] if at < first_cut else as_real(self._cut(values, at)) for at in plan.inputs]
            edges = [torch_private.history_of(as_real(self._cut(values, at))) for at in plan.edges if at >= 0]
            last = root if plan.fused else None
            if last is None and not operands:  # its results require grad, though no gradient flows
                last = torch.empty(0, device="cpu").requires_grad_()
            outputs = _attach_stage(*operands, last, (call, position, plan, values, edges))
            seen = []
            for (_, result, cut), y in zip(plan.stage.outputs, outputs, strict=False):
                if result is not None:
                    results[result] = y
                if cut is not None:
                    values[first_cut + cut] = y
                    seen.append(weakref.ref(y))
            call.results.append(seen)
            values += outputs[len(plan.stage.outputs) :]
        return results + [self._cut(values, first_cut + at) for at in range(len(source.cuts))]

    def _cut(self, values: list[Any], place: int) -> torch.Tensor:
        if values[place] is None and (derivation := self._cuts[place - self._first_cut].derivation) is not None:
            shift = self._first_cut - self._first_output
            operands = (at if at < self._first_output else at + shift for at in derivation.operands)
            made = derivation.make(*(self._cut(values, at) for at in operands))
            for at, cut in enumerate(self._cuts, self._first_cut):
                if cut.derivation is derivation:
                    values[at] = made[cut.output]
        tensor: torch.Tensor = values[place]
        return tensor

    def stage_backward(self, ctx: Any, cotangents: Sequence[Any]) -> Gradients:
        plan, call = self._plans[ctx.position], ctx.call
        nothing = (None,) * (len(plan.inputs) + 2)
        if call.has_root and (leaving := self._leaving(call, ctx.position, cotangents)) is not None:
            if ctx.has_hooks:
                raise RuntimeError(f"a result of `{ctx.passes.compiler.name}` got a hook during its backward pass")
            leaving.left[ctx.position] = (_saved_by(ctx), cotangents)
            return nothing
        if all(g is None for g in cotangents):
            return nothing
        given = _saved_by(ctx)
        own, others = iter(given[len(plan.saved) :]), iter(ctx.edges)
        given[len(plan.saved) :] = [*(next(own if at < 0 else others) for at in plan.edges), *cotangents]
        del own
        return *plan.passes.run(given, call.sizes, ctx if ctx.has_saved else None), None, None

    def _leaving(self, call: _Call, position: int, cotangents: Sequence[Any]) -> _Pass | None:
        """Where the stage is to leave its work, unless it has to do it itself."""
        task, fused = torch_private.graph_task(), self._plans[position].fused
        found = call.passes[task]() if task in call.passes else None
        if found is not None and position in found.claimed:
            return found
        if not fused or task < 0 or torch.is_grad_enabled() or all(g is None for g in cotangents):
            return None
        if call.is_watched(fused):
            return None
        if found is None:
            torch_private.after_backward(found := _Pass())
            call.passes[task] = weakref.ref(found)
        found.claimed.update(fused)
        return found

    def root_backward(self, call: _Call) -> Gradients:
        held = call.passes.pop(torch_private.graph_task(), None)
        if held is None or (found := held()) is None:
            return (None,) * (self._first_output + 1)
        key = tuple(sorted(found.claimed))
        if key not in self._fused:
            self._fused[key] = self._passes_for(stages.fused_part(self._forward, [self._plans[x].stage for x in key]))
        passes, saved, cotangents = self._fused[key], dict[Node, torch.Tensor](), list[torch.Tensor | None]()
        for position in key:
            plan = self._plans[position]
            # A stage that still waits for another thread's gradient will take that through by itself.
            left = found.left.pop(position, None) or (_saved_by(call.nodes[position]()), [None] * len(plan.outputs))
            saved.update(zip(plan.stage.saved, left[0], strict=False))
            cotangents += left[1]
        given = [*map(saved.get, passes.saved), *cotangents]
        del left, saved, cotangents  # so that the program can free each at its last use
        return *passes.run(given, call.sizes), None


def _fused_with(found: Sequence[stages.Stage], cuts: Sequence[Cut]) -> list[list[int]]:
    """See `_Plan.fused`. Nothing fuses across torch's own nodes, or through a rule that needs its whole cotangent."""
    makers = {x.node: at for at, stage in enumerate(found) for x in stage.outputs if x.cut is not None}
    cut_nodes, blocked = {cut.node for cut in cuts}, set[int]()
    closures: list[set[int]] = []
    for position, stage in enumerate(found):
        direct = [makers.get(x) for x in stage.inputs if x in cut_nodes]
        closures.append({position}.union(*(closures[at] for at in direct if at is not None)))
        if None in direct:
            blocked.add(position)
    feeding = {at for position, closure in enumerate(closures) for at in closure if at != position}
    blocked.update(at for at in feeding if any(map(has_nonlinear_rule, found[at].body)))
    return [[] if at in feeding or closure & blocked else sorted(closure) for at, closure in enumerate(closures)]


def _saved_by(ctx: Any) -> list[Any]:
    try:
        return [*ctx.saved_tensors] if ctx.has_saved else []
    except RuntimeError as error:
        explain_error(ctx, error)
        raise


class JittedStage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.call, ctx.position, plan, values, ctx.edges = args[-1]
        ctx.call.nodes.append(weakref.ref(ctx))
        ctx.passes = plan.passes
        ctx.set_materialize_grads(False)
        outputs = [values[x].detach() if isinstance(x, int) else blank(x) for x in plan.outputs]
        saved = [outputs[~at] if at < 0 else values[at] for at in plan.saved]
        saved += [outputs[~at] for at in plan.edges if at < 0]
        ctx.has_saved = bool(saved)  # otherwise, as in eager, any number of passes may go through it
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return ctx.call.staged.stage_backward(ctx, cotangents)


class JittedRoot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.call, device = args[-1]
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return ctx.call.staged.root_backward(ctx.call)


torch_private.noticing_hooks(torch_private.context_class(JittedStage))
torch_private.skip_frames_in_dynamo(
    JittedStage.forward, JittedStage.backward, JittedRoot.forward, JittedRoot.backward, _saved_by,
    *vars(Staged).values(), *vars(_Call).values(),
)  # fmt: skip
_attach_stage, _attach_root = torch_private.direct_apply(JittedStage), torch_private.direct_apply(JittedRoot)
