"""The compiler's stages, in order: from a trace to the schedule of each of its programs.

`jit` builds and runs these schedules, `explain` describes them and `export` writes them into a file.
"""

from __future__ import annotations

import functools
import math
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
from tgrad.frontend import size_limit
from tgrad.frontend.trace import Trace
from tgrad.ir import Graph, Shape
from tgrad.ir.conditions import current_facts
from tgrad.ir.loop import ChunkLoop, Refusal, RowLoop, loop_of, node_count
from tgrad.ir.printer import UniqueNames
from tgrad.ir.verifier import verify
from tgrad.kernels.kernel import Kernel
from tgrad.kernels.renderer import Launch, Renderer
from tgrad.loops.rolling import rolled
from tgrad.planner.loops import bodies_of, loop_kernel
from tgrad.planner.plan import LibraryCall, Plan, make_plan
from tgrad.planner.schedule import Schedule, make_schedule, render, render_in_batches
from tgrad.planner.updates import with_updates_in_place
from tgrad.policy import Policy
from tgrad.rewrites.chunking import in_chunks
from tgrad.rewrites.contractions import contract_products
from tgrad.rewrites.fold_products import fold_products
from tgrad.rewrites.in_place import order_reads_before_writes, write_in_place
from tgrad.rewrites.late_recomputation import recompute_late
from tgrad.rewrites.loop_lengths import Lengths
from tgrad.rewrites.loop_pruning import prune_loops
from tgrad.rewrites.ordered_scatters import order_scatters
from tgrad.rewrites.ownership import Request, separate
from tgrad.rewrites.pair_sums import write_out_pair_sums
from tgrad.rewrites.row_loops import in_row_loops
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
    is_chunk: bool = False  # the body of a ChunkLoop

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


def differentiable(trace: Trace, policy: Policy, *, save_inputs: bool = True, lifted: bool = False) -> Differentiable:
    """A `lifted` one is for the transforms, which change its sizes before any are planned for."""
    count = len(trace.graph.outputs)  # a gradient can arrive at a cut, as it can at a result
    graph = Graph(trace.graph.inputs, [*trace.graph.outputs, *(cut.node for cut in trace.cuts)], trace.graph.effects)
    graph, by_size = _verified(graph, policy), policy.by_size and not lifted
    if by_size:
        graph = _verified(write_out_pair_sums(graph, policy), policy)
    graph, refusals = _with_loops(graph, trace.op_count, policy)
    if by_size:
        graph = _verified(with_early_gradients(graph, policy), policy)
    cuts = [cut._replace(node=node) for cut, node in zip(trace.cuts, graph.outputs[count:], strict=True)]
    graph = Graph(graph.inputs, graph.outputs[:count], graph.effects)
    results = [result._replace(node=node) for result, node in zip(trace.results, graph.outputs, strict=True)]
    source = Differentiable(graph, trace.input_strides, results, trace.volatile_inputs(save_inputs), cuts=cuts)
    if lifted:  # a transform may hand the caller's results to the next one as inputs, so they are never saved
        return replace(source, results=[result._replace(may_be_saved=False) for result in results])
    source = replace(source, gradient_sources=trace.gradient_sources, has_hooks=trace.has_hooks)
    return replace(source, activations=trace.activations, refusals=refusals)


def _with_loops(graph: Graph, op_count: int, policy: Policy) -> tuple[Graph, list[Refusal]]:
    """A memory budget chooses among the values of all rounds, so it leaves loops written out if it can."""
    is_too_large = op_count > size_limit.MAX_OPS
    is_rolled = policy.by_size and (is_too_large or not policy.has_budget)
    if is_too_large:  # then a copy of the weights is the lesser evil
        policy = replace(policy, fewest_stacked_rounds=policy.fewest_rounds, stacked_weight_bytes=math.inf)
    smaller, refusals = rolled(graph, policy) if is_rolled else (graph, [])
    if is_too_large and op_count * node_count(smaller) > size_limit.MAX_OPS * node_count(graph):
        raise size_limit.too_large("".join(f". {refusal.text}" for refusal in refusals[:1]))
    return _verified(smaller, policy), refusals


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
    if job.is_chunk:
        return _verified(separate(graph, job.requests, ()), policy)
    if policy.by_size:
        graph = _verified(write_in_place(graph, job.requests, policy), policy)
    graph = _verified(simplify(graph, policy), policy)
    graph = _verified(prune_loops(graph, policy), policy)
    chunked = job.of.repeated_products(policy) if policy.by_size else frozenset()
    graph = _verified(contract_products(graph, chunked, job.of.blockwise_products, policy), policy)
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


def schedule(job: Job, renderer: Renderer[Any], name: str, policy: Policy, carries: int = 0) -> Schedule:
    """For the body of a loop, `carries` says how many of its first outputs are the next values of its inputs."""
    plan = _plan(job, renderer, policy)
    plan_loop = functools.partial(_planned_loop, job, renderer, policy)
    if not policy.by_size:
        steps, stops = render(plan, renderer, f"{name}_{job.phase}", plan_loop)
        return make_schedule(plan.inputs, steps, plan.outputs, stops, reuse=False)
    if not job.saves:
        plan = with_updates_in_place(plan, job.requests, policy)
    steps, stops = render_in_batches(plan, renderer, f"{name}_{job.phase}", plan_loop, policy)
    last, last_stops = render_in_batches(
        replace(plan, steps=plan.updates), renderer, f"{name}_update", plan_loop, policy
    )
    updates = cast(list[Launch], last)
    return make_schedule(
        plan.inputs, steps, plan.outputs, {**stops, **last_stops}, reuse=True, updates=updates, carries=carries
    )


def _plan(job: Job, renderer: Renderer[Any], policy: Policy) -> Plan:
    graph, strides, requests = rewrite(job, policy), job.input_strides, job.requests
    if (limits := renderer.limits.loop_blocks) is not None and any(map(loop_of, graph.nodes)):
        graph = _verified(separate(in_row_loops(graph, limits, policy), requests, job.volatile_inputs), policy)
    if policy.shares_lengths and (facts := current_facts()) and (lengths := Lengths(graph)).symbols:
        facts.hints = {**facts.hints, **dict.fromkeys(lengths.symbols.values(), policy.tuned_rounds)}
        strides = [*map(lengths.strides, graph.inputs, strides)]
        pairs = zip(graph.outputs, requests, strict=True)
        requests = [each._replace(strides=each.strides and lengths.strides(x, each.strides)) for x, each in pairs]
        graph = _verified(lengths.graph(), policy)
    return make_plan(graph, strides, requests, job.device, renderer.limits, policy)


def _planned_loop(
    job: Job, renderer: Renderer[Any], policy: Policy, call: LibraryCall, name: str
) -> Launch | LibraryCall:
    """A body goes through the same stages as a program."""
    loop, jobs = call.node.attrs.routine, []
    for graph, strides, requests in bodies_of(call):
        source = Differentiable(graph, strides, (), order=job.of.order)
        jobs.append(Job(source, graph, requests, is_chunk=isinstance(loop, ChunkLoop)))
    policy = replace(policy, memory_budget=None, shares_lengths=False)
    if not isinstance(loop, RowLoop):
        main = schedule(jobs[0], renderer, name, policy, carries=loop.carries)
        return call._replace(
            bodies=[main, *(schedule(replay, renderer, f"{name}_replay", policy) for replay in jobs[1:])]
        )
    plans, names = [_plan(body, renderer, policy) for body in jobs], UniqueNames()
    kernels = [cast(list[Kernel], plan.steps) for plan in plans]
    launches = [
        [x for kernel in own for x in renderer.render_in_loop(kernel, names.new(f"{name}_step"))] for own in kernels
    ]
    launch: Launch = renderer.loop(loop_kernel(call, plans, launches), name)
    return launch
