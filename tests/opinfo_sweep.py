"""Runs PyTorch's own operator samples through jit, and holds values and gradients against eager.

python -m tests.opinfo_sweep --backend c --dtypes float32 int64 --samples 5 --names 'nn.functional.*'
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import math
import random
import re
import sys
import textwrap
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

import tgrad
from tests.spying import spy_on_calls
from tests.support import moved, tensors_of
from tgrad.frontend.tracer import Tracer

DIFFERS, EAGER, LIBRARY_CALLS, FUSED = OUTCOMES = ("differs", "eager fallback", "compiled with library calls", "fused")
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, 3.0, -3.0, 6.0, 30.0, -30.0, math.inf, -math.inf, math.nan]
# Their values are whatever the memory held.
UNINITIALISED = ("empty*", "new_empty*", "resize_", "resize_as_")
DEFAULT_DTYPES = ("float32", "float64", "bfloat16", "int64", "bool", "complex64")
PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


@dataclass
class Verdict:
    """The worst outcome of one entry's samples, and the causes of each outcome."""

    name: str
    differentiable: bool
    samples: int = 0
    causes: dict = field(default_factory=lambda: collections.defaultdict(list))
    fallbacks: list = field(default_factory=list)  # the causes, in every dtype and variant

    @property
    def outcome(self):
        return next(outcome for outcome in OUTCOMES if outcome in self.causes)

    def __str__(self):
        return f"{self.name}: {self.outcome}: {'; '.join(list(dict.fromkeys(self.causes[self.outcome]))[:4])}"


def entries(patterns=("*",)):
    return [op for op in common_methods_invocations.op_db if matches(op.full_name, patterns)]


@functools.cache
def listed_as_eager():
    """The entries that docs/operators.md says run eagerly. Any other that does so has regressed."""
    table = PAGE.read_text().partition(f"\n## {EAGER.capitalize()}\n")[2].partition("\n## ")[0]
    rows = [line.split(" | ")[0].removeprefix("| ") for line in table.strip().splitlines()[2:]]
    return {name for row in rows for name in row.split(", ")}


def matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def as_function(op, sample, variant, is_gauged=False):
    """A function of the sample's tensors alone, and those tensors.

    A gauged one drops what has no derivative, such as the phase of an eigenvector.
    """
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[at] for at in places]
    constants = [None if at in places else leaf for at, leaf in enumerate(leaves)]
    plain, in_place = op.op, op.inplace_variant

    if variant == "out=":
        with torch.no_grad():
            result = plain(sample.input, *sample.args, **sample.kwargs)
        types = [(y.shape, y.dtype, y.device) for y in tensors_of(result)]
        single = isinstance(result, torch.Tensor)

    def function(*tensors):
        given = iter(tensors)
        first, args, kwargs = tree_unflatten(
            [next(given) if at in places else x for at, x in enumerate(constants)], structure
        )
        if variant == "in place":
            return in_place(first.clone(), *args, **kwargs)
        if variant == "out=":
            out = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in types]
            out = out[0] if single else out
            plain(first, *args, **kwargs, out=out)
            return out
        result = plain(first, *args, **kwargs)
        return sample.output_process_fn_grad(result) if is_gauged else result

    return function, tensors


def edge_samples(op, dtype, device, samples, requires_grad):
    """Zeros, ties, infinities and NaN, which the samples themselves avoid."""
    grid = torch.tensor(EDGES, dtype=dtype, device=device)
    if isinstance(op, UnaryUfuncInfo):
        yield SampleInput(grid.requires_grad_(requires_grad), args=samples[0].args, kwargs=samples[0].kwargs)
    elif isinstance(op, BinaryUfuncInfo):
        a, b = (x.clone().requires_grad_(requires_grad) for x in torch.meshgrid(grid, grid, indexing="ij"))
        yield SampleInput(a, args=(b,), kwargs=samples[0].kwargs)
    elif not matches(
        op.full_name, ("linalg.*", "*svd*", "*lu*_*", "lu", "*cholesky*", "pinverse", "*qr*", "*solve*", "pca*")
    ):
        for sample in samples[:3]:
            x = sample.input
            if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dtype == dtype:
                tied = (x.detach() / 3).round().requires_grad_(x.requires_grad)
                yield SampleInput(tied, args=sample.args, kwargs=sample.kwargs)


def cases(op, dtype, device, limit, seed, variants):
    """Samples with the variant to run each in: all as they are, and the first few in the other ways too."""
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    requires_grad &= dtype.is_floating_point or dtype.is_complex
    torch.manual_seed(seed)
    samples = list(op.sample_inputs(device, dtype, requires_grad=requires_grad, set_seed=False))
    random.Random(seed).shuffle(samples)
    samples = samples[:limit]
    yield from ((sample, "plain") for sample in samples)
    if not variants:
        return
    if samples and dtype in (torch.float32, torch.float64):
        yield from ((sample, "edges") for sample in edge_samples(op, dtype, device, samples, requires_grad))
    for sample in samples[:2]:
        if op.inplace_variant is not None and not sample.broadcasts_input:
            yield sample, "in place"
        if op.supports_out:
            yield sample, "out="


def observe(function, tensors, device, *, differentiate, order=1, dtype=lambda x: x.dtype):
    """Everything that a caller could see: results, the arguments afterwards, and gradients."""

    def fresh(x):
        copy = moved(x, x.device) if x.layout == torch.strided and not x.storage_offset() else _with_offset(x)
        return copy.detach().to(dtype(x)).requires_grad_(x.requires_grad and differentiate)

    inputs = [fresh(x) for x in tensors]
    (torch.default_generator if device == "cpu" else torch).manual_seed(0)  # the latter takes milliseconds
    results = tree_flatten(function(*inputs))[0]
    seen, found = {"result": results, "argument": inputs}, results
    for n in range(1, order + 1):
        found = seen[f"gradient {n}"] = _gradients(found, inputs, create_graph=n < order)
    return seen


def _with_offset(x):
    """`as_strided` may reach the rest of the storage."""
    if x.layout != torch.strided:
        return x.detach().clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _gradients(outputs, inputs, *, create_graph):
    outputs = [y.to_dense() for y in tensors_of(outputs) if y.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    # Cotangents that every dtype holds exactly, so that a float64 run is of the same problem.
    seeds = [((torch.arange(y.numel(), device=y.device) * 5 % 17 - 8.5) / 4).view(y.shape).to(y.dtype) for y in outputs]
    seeds = [g + 0.5j if g.is_complex() else g for g in seeds]
    if not (outputs and inputs):
        return [None] * len(inputs)
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, create_graph=create_graph)


def _close(got, expected, tolerance):
    got, expected = (x.detach().to_dense().to(torch.promote_types(x.dtype, torch.float64)) for x in (got, expected))
    return torch.isclose(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _equal(got, expected):
    return got.to_dense() == expected.to_dense()


def difference(got, expected, exact, *, values, tolerance):
    """The first thing that differs. An element passes if it is near eager's, or near eager's in float64."""
    for what in expected:
        if len(got[what]) != len(expected[what]):
            return f"number of {what}s"
        for at, (x, y) in enumerate(zip(got[what], expected[what], strict=True)):
            if what == "gradient 2":  # a derivative that is zero everywhere may be left out
                x, y = (torch.zeros_like(b) if a is None and b is not None else a for a, b in ((x, y), (y, x)))
            if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
                if values and repr(x) != repr(y):
                    return f"{what} {at} is {type(x).__name__}, not {type(y).__name__}"
            elif _facts(x, what) != _facts(y, what):
                return f"{what} {at} has {_facts(x, what)}, not {_facts(y, what)}"
            elif values:
                inexact = x.is_floating_point() or x.is_complex()
                good = _close(x, y, max(tolerance, TOLERANCES.get(x.dtype.to_real(), 0))) if inexact else _equal(x, y)
                if inexact and not good.all() and (truth := exact()) is not None:
                    good |= _close(x, truth[what][at], tolerance)
                if not good.all():
                    wrong = (f"{z.to_dense()[~good][:3].tolist()}" for z in (x, y))
                    return f"{what} {at} holds {', not '.join(wrong)}"
    return None


def _facts(x, what):
    if what != "result" or x.layout != torch.strided:
        return tuple(x.shape), x.dtype
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]
    return tuple(x.shape), x.dtype, x.requires_grad, strides


def in_float64(x):
    return torch.promote_types(x.dtype, torch.float64) if x.is_floating_point() or x.is_complex() else x.dtype


def _in_vector_code(function):
    """Eager runs a short tensor through its scalar code. At NaN and at -0.0, its vector code may give another slope."""
    return lambda x: tree_map(lambda y: y[: len(x)], function(torch.cat([x, x.detach().repeat(4)])))


def run_case(op, sample, variant, dtype, backend, device, order):
    """An outcome and its cause; None if eager rejects the case."""
    order = order if variant == "plain" and op.supports_gradgrad else 1
    options = {"differentiate": variant != "out=", "order": order}
    for is_gauged in (False, True):
        with contextlib.suppress(Exception):
            function, tensors = as_function(op, sample, variant, is_gauged)
            expected = observe(function, tensors, device, **options)
            break
    else:
        return None

    def exact():
        with contextlib.suppress(Exception):
            reference = _in_vector_code(function) if variant == "edges" and isinstance(op, UnaryUfuncInfo) else function
            return observe(reference, tensors, device, dtype=in_float64, **options)

    jitted = tgrad.jit(function, backend=backend)
    calls = spy_on_calls(jitted)
    label = f"{variant} {str(dtype).removeprefix('torch.')} {[tuple(x.shape) for x in tensors]}"
    try:
        got = observe(jitted, tensors, device, **options)
    except Exception as error:
        return DIFFERS, f"{label}: raises {type(error).__name__}: {str(error)[:200]}"
    values = "random_seed" not in calls and not matches(op.full_name, UNINITIALISED)
    if cause := difference(got, expected, exact, values=values, tolerance=TOLERANCES.get(dtype.to_real(), 0)):
        return DIFFERS, f"{label}: {cause}"
    for reason in tgrad.stats(jitted).eager_reasons:
        reason = reason.split(": ", 1)[-1]
        return (
            (DIFFERS, f"{label}: {reason}")
            if re.search("bug in tgrad|tgrad failed|differed from", reason)
            else (EAGER, reason)
        )
    results = tensors_of(expected["result"])
    is_empty = results and not any(y.numel() for y in results)
    calls = [] if is_empty else sorted(set(calls) - {"random_seed"})
    return (LIBRARY_CALLS, ", ".join(calls)) if calls else (FUSED, "")


@contextlib.contextmanager
def quiet_and_unseeded():
    """Some entries reseed inside the call. `observe` seeds outside it, as a user would."""
    unseeded = mock.patch.object(common_methods_invocations, "wrapper_set_seed", lambda f, *args, **kw: f(*args, **kw))
    with warnings.catch_warnings(), unseeded:
        warnings.simplefilter("ignore")
        yield


def fallback_of(op):
    """Why tracing an entry's first sample fails; None if it does not, or if the entry does not run on a CPU."""
    dtypes = (getattr(torch, name) for name in DEFAULT_DTYPES)
    dtype = next((dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu")), None)
    if dtype is None or op.name.startswith("jiterator"):
        return None
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with quiet_and_unseeded():
        sample = next(iter(op.sample_inputs_func(op, "cpu", dtype, requires_grad)))  # `sample_inputs` walks the stack
        function, tensors = as_function(op, sample, "plain")
        for _ in range(2):  # a first call may set something up
            tracer = Tracer(function, tuple(tensors), {})
            tracer.run()
            if not tracer.had_side_effect:
                break
    return tracer.failure and tracer.failure.cause


def sweep(
    op,
    *,
    backend="interpreter",
    device="cpu",
    dtypes=DEFAULT_DTYPES,
    samples=None,
    others=2,
    seed=0,
    order=1,
    variants=True,
):
    """The first of `dtypes` that the entry supports decides how it counts. The others can only show differences."""
    verdict = Verdict(op.full_name, op.supports_autograd)
    supported = [dtype for dtype in (getattr(torch, name) for name in dtypes) if dtype in op.supported_dtypes(device)]
    with quiet_and_unseeded():
        for dtype in supported:
            for sample, variant in cases(
                op, dtype, device, samples if dtype is supported[0] else others, seed, variants
            ):
                if (found := run_case(op, sample, variant, dtype, backend, device, order)) is not None:
                    verdict.samples += 1
                    if found[0] == EAGER:
                        verdict.fallbacks.append(found[1])
                    if found[0] == DIFFERS or (dtype is supported[0] and variant == "plain"):
                        verdict.causes[found[0]].append(found[1])
    return verdict if verdict.causes else None


def _sweep_entry(patterns, options, position):
    torch.set_num_threads(1)
    return sweep(entries(patterns)[position], **options)


def counts(verdicts):
    return collections.Counter(verdict.outcome for verdict in verdicts)


def _listed(verdicts):
    return textwrap.fill(", ".join(sorted(v.name for v in verdicts)), 120, break_on_hyphens=False)


def page(verdicts, command):
    """docs/operators.md."""
    differentiable = [v for v in verdicts if v.differentiable]
    rest = [v for v in verdicts if not v.differentiable]
    lines = [
        "# Operators\n",
        textwrap.fill(
            f"Generated by `{command}` with torch {torch.__version__.partition('+')[0]}, from "
            f"{sum(v.samples for v in verdicts):,} runs of PyTorch's OpInfo samples. Each run compares results, "
            "strides, arguments and gradients with eager, also in place, with `out=`, and on zeros, ties, infinities "
            "and NaN. Values drawn inside kernels are not eager's, so only their types are compared.",
            120,
        ),
        "\nAn entry counts by its worst float32 sample, forward and backward, and as differing if a sample of any",
        "dtype does. A matrix product is a library call. Calls for an empty result do not count.\n",
        "| outcome | differentiable entries | other entries |\n| --- | ---: | ---: |",
        *(f"| {outcome} | {counts(differentiable)[outcome]} | {counts(rest)[outcome]} |" for outcome in OUTCOMES[::-1]),
    ]
    for outcome in OUTCOMES[::-1]:
        group = [v for v in verdicts if v.outcome == outcome]
        if group:
            lines.append(f"\n## {outcome.capitalize()}\n")
        if outcome == EAGER:
            by_cause = collections.defaultdict(list)
            for verdict in group:
                by_cause[verdict.causes[EAGER][0]].append(verdict.name)
            lines += ["| entries | run eagerly because |\n| --- | --- |"]
            lines += [f"| {', '.join(names)} | {cause} |" for cause, names in sorted(by_cause.items())]
        elif group:
            parts = {"Differentiable": [v for v in group if v.differentiable]}
            parts["Others"] = [v for v in group if not v.differentiable]
            lines.append("\n\n".join(f"{title}:\n{_listed(part)}" for title, part in parts.items() if part))
    return "\n".join(lines) + "\n"


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="interpreter", choices=("interpreter", "c", "triton"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=DEFAULT_DTYPES, help="the first one decides how an entry counts")
    parser.add_argument("--names", nargs="+", default=["*"], help="shell patterns")
    parser.add_argument("--samples", type=int, help="per entry in the first dtype (default: all)")
    parser.add_argument("--others", type=int, default=2, help="samples per entry in each other dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--order", type=int, default=1, choices=(1, 2), help="of the gradients compared")
    parser.add_argument(
        "--show", default=EAGER, choices=OUTCOMES, help="print entries with this outcome or a worse one"
    )
    parser.add_argument("--no-variants", dest="variants", action="store_false", help="skip in-place, out= and edges")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--page", type=Path, help="write the results there, as Markdown")
    options = vars(parser.parse_args(argv))
    names, show, jobs, path = (options.pop(name) for name in ("names", "show", "jobs", "page"))
    if not (chosen := entries(names)):
        parser.error(f"no OpInfo entry matches {' '.join(names)}")
    verdicts = []
    with ProcessPoolExecutor(jobs) as pool:
        for verdict in filter(None, pool.map(functools.partial(_sweep_entry, names, options), range(len(chosen)))):
            verdicts.append(verdict)
            if OUTCOMES.index(verdict.outcome) <= OUTCOMES.index(show):
                print(verdict, flush=True)
    differentiable = counts(v for v in verdicts if v.differentiable)
    print(f"all entries: {dict(counts(verdicts))}\ndifferentiable: {dict(differentiable)}")
    regressed = [v.name for v in verdicts if v.outcome == EAGER and v.name not in listed_as_eager()]
    if regressed:
        print(f"run eagerly, and {PAGE.name} does not say so: {', '.join(regressed)}")
    if path:
        path.write_text(page(verdicts, " ".join(["python -m tests.opinfo_sweep", *argv])))
    return int(bool(regressed) or counts(verdicts)[DIFFERS] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
