"""The compiler's stages, in order: from a trace to the schedule of each of its programs.

`jit` builds and runs these schedules, `explain` describes them and `export` writes them into a file.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from tgrad.autodiff.budget import Trade
from tgrad.autodiff.differentiable import Backward, Differentiable, Forward, Layouts, Part, backward_pass, forward_pass
from tgrad.autodiff.early_gradients import with_early_gradients
from tgrad.autodiff.inner_passes import with_inner_recomputation
from tgrad.autodiff.recomputation import has_checkpoints
from tgrad.errors import MemoryBudgetError
from tgrad.frontend.trace import Trace
from tgrad.ir import Graph, Shape
from tgrad.ir.verifier import verify
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.planner.plan import make_plan
from tgrad.planner.schedule import Schedule, make_schedule, render, render_in_batches
from tgrad.planner.updates import with_updates_in_place
from tgrad.policy import Policy
from tgrad.rewrites.chunking import in_chunks
from tgrad.rewrites.contractions import contract_products
from tgrad.rewrites.fold_products import fold_products
from tgrad.rewrites.in_place import order_reads_before_writes, write_in_place
from tgrad.rewrites.late_recomputation import recompute_late
from tgrad.rewrites.ordered_scatters import order_scatters
from tgrad.rewrites.ownership import Request, separate
from tgrad.rewrites.pair_sums import write_out_pair_sums
from tgrad.rewrites.scatter_chains import chain_scatters
from tgrad.rewrites.simplify import simplify
from tgrad.rewrites.thin_products import write_out_thin_products
from tgrad.rewrites.whole_axes import over_whole_axes


class Job(NamedTuple):
    """One program to compile: a graph that computes `of`, and how its outputs are wanted."""

    of: Differentiable
    graph: Graph
    requests: Sequence[Request]
    volatile_inputs: Collection[int] = ()  # nothing that is returned or saved may share their memory
    saves: bool = False  # then it leaves its inputs to be written by copying, as BatchNorm's statistics are
    trades: Sequence[Trade] = ()  # for its own backward passes, and for the one that it saves for

    @property
    def phase(self) -> str:
        return "backward" if self.of.order else "forward"

    @property
    def device(self) -> torch.device:
        return self.graph.device

    @property
    def input_strides(self) -> Sequence[Shape]:
        return self.of.input_strides


def _verified(graph: Graph, policy: Policy) -> Graph:
    if policy.verify:
        verify(graph)
    return graph


# 1. Differentiate. A function gives one job without grad. With grad it gives a forward job, and later backward ones.


def differentiable(trace: Trace, policy: Policy, *, save_inputs: bool = True) -> Differentiable:
    graph, cuts = _verified(trace.graph, policy), trace.cuts
    if policy.by_size:
        count = len(graph.outputs)  # a gradient can arrive at a cut, as it can at a result
        graph = Graph(graph.inputs, [*graph.outputs, *(cut.node for cut in cuts)], graph.effects)
        graph = _verified(write_out_pair_sums(graph, policy), policy)
        graph = _verified(with_early_gradients(graph, policy), policy)
        cuts = [cut._replace(node=node) for cut, node in zip(cuts, graph.outputs[count:], strict=True)]
        graph = Graph(graph.inputs, graph.outputs[:count], graph.effects)
    results = [result._replace(node=node) for result, node in zip(trace.results, graph.outputs, strict=True)]
    volatile, sources = trace.volatile_inputs(save_inputs), trace.gradient_sources
    source = Differentiable(
        graph, trace.input_strides, results, volatile, sources, cuts=cuts, has_hooks=trace.has_hooks
    )
    return replace(source, activations=trace.activations)


def without_saving(source: Differentiable, policy: Policy) -> Job:
    return _within_budget(Job(source, _verified(source.graph, policy), source.requests), None, policy)


def forward(source: Differentiable, policy: Policy) -> tuple[Forward, Job]:
    found = forward_pass(source, policy)
    job = Job(source, _verified(found.graph, policy), found.requests, source.volatile_inputs, bool(found.saved))
    return found, _within_budget(job, found.trade, policy)


def backward(
    part: Part, layouts: Layouts, create_graph: bool, policy: Policy, unwanted: Collection[int] = ()
) -> tuple[Backward, Job]:
    found = backward_pass(part, layouts, create_graph, policy, unwanted)
    return found, Job(found.gradients, _verified(found.gradients.graph, policy), found.requests)


def _within_budget(job: Job, saving: Trade | None, policy: Policy) -> Job:
    """A derivative that is differentiated again comes as close to the budget as it can, since its function met it."""
    if job.of.order or not policy.by_size:
        return job
    graph, trades = with_inner_recomputation(job.graph, job.of.activations, policy)
    trades += [saving] if saving else []
    if policy.insists_on_budget and (unmet := [trade for trade in trades if trade.is_over_budget]):
        worst = max(unmet, key=lambda trade: trade.share)
        raise MemoryBudgetError(
            f"memory_budget={worst.budget} cannot be met: the least possible is {worst.share}. Of the {worst.usual:,} "
            f"bytes that would be saved, {worst.held:,} are arguments, random draws or other values that cannot be "
            "recomputed."
        )
    return job._replace(graph=_verified(graph, policy), trades=trades)


# 2. Rewrite. The interpreter runs the graph that comes out.


def rewrite(job: Job, policy: Policy) -> Graph:
    graph = job.graph
    if policy.by_size:
        graph = _verified(write_in_place(graph, job.requests, policy), policy)
    graph = _verified(simplify(graph, policy), policy)
    chunked = job.of.repeated_products(policy) if policy.by_size else frozenset()
    graph = _verified(contract_products(graph, chunked, policy), policy)
    if torch.are_deterministic_algorithms_enabled():
        graph = _verified(order_scatters(graph), policy)
    if policy.by_size:
        graph = _verified(write_out_thin_products(graph, policy), policy)
        graph = _verified(fold_products(graph), policy)
        graph = _verified(in_chunks(graph, chunked, policy), policy)
        graph = _verified(over_whole_axes(graph, policy), policy)
        graph = _verified(order_reads_before_writes(graph), policy)
    graph = _verified(chain_scatters(graph), policy)
    graph = _verified(separate(graph, job.requests, job.volatile_inputs), policy)
    if policy.by_size and (job.trades or job.of.order) and (policy.has_budget or has_checkpoints(job.graph)):
        graph = _verified(recompute_late(graph, job.input_strides, job.of.saved_count), policy)
    return graph


# 3. Plan, 4. render and 5. schedule.


def schedule(job: Job, renderer: Renderer[Any], name: str, policy: Policy) -> Schedule:
    graph = rewrite(job, policy)
    plan = make_plan(graph, job.input_strides, job.requests, job.device, renderer.limits, policy)
    if not policy.by_size:
        steps, stops = render(plan, renderer, f"{name}_{job.phase}")
        return make_schedule(plan.inputs, steps, plan.outputs, stops, reuse=False)
    if not job.saves:
        plan = with_updates_in_place(plan, job.requests, policy)
    steps, stops = render_in_batches(plan, renderer, f"{name}_{job.phase}", policy)
    last, last_stops = render_in_batches(replace(plan, steps=plan.updates), renderer, f"{name}_update", policy)
    updates = cast(list[Launch], last)
    return make_schedule(plan.inputs, steps, plan.outputs, {**stops, **last_stops}, reuse=True, updates=updates)
