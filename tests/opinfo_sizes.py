"""Calls one jitted function with each of PyTorch's operator samples at several sizes, and compares with eager.

python -m tests.opinfo_sizes --samples 5 --names 'nn.functional.*' --retraces
"""

import argparse
import collections
import functools
import random
import sys
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import tgrad
from tests.opinfo_sweep import (
    TOLERANCES,
    UNINITIALISED,
    cases,
    difference,
    entries,
    in_float64,
    listed_as_eager,
    matches,
    observe,
    quiet_and_unseeded,
)
from tests.spying import spy_on_calls
from tests.support import tensors_of
from tgrad._jit import jit_function_of

# Eager does not check all of their arguments, and may crash on a changed one.
UNCHECKED = ("*unsafe*", "*ctc_loss", "*segment_reduce*", "*embedding_bag", "*max_unpool*", "as_strided*", "*lu_*")
UNCHECKED += ("linalg.ldl_solve", "*batch_norm*", "*_backward*", "*fractional*", "jiterator*", "*grid_sample*")
# Repeated elements would leave their gradients undefined: at a tie, or at a singular matrix.
NEED_DISTINCT_ELEMENTS = ("*quantile", "linalg.qr")
# For an empty batch, eager returns whatever the memory held.
UNINITIALISED_IF_EMPTY = ("*.multi_margin_loss", "*.multilabel_margin_loss")
MOST_ELEMENTS = 20_000


@dataclass
class Verdict:
    calls: int = 0  # that ran compiled
    errors: int = 0  # calls in which both raised
    differences: list = field(default_factory=list)
    retraces: list = field(default_factory=list)  # though all sizes had only grown in step


def _resized(x, change):
    """Repeats or crops the elements, so they stay in the op's domain. The axes keep their order in memory."""
    y = x.detach()
    for axis, size in enumerate(x.shape):
        if size > 1:
            y = y.index_select(axis, torch.arange(change(size)) % size)
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    return torch.empty_permuted(y.shape, order, dtype=y.dtype).copy_(y).requires_grad_(x.requires_grad)


def _changed(arguments, change, scale):
    """A whole number follows the axes of that size. With a `scale`, so do all others above 1, and floats."""
    sizes = {size for x in arguments if isinstance(x, torch.Tensor) for size in x.shape}

    def changed(x):
        if isinstance(x, torch.Tensor):
            return _resized(x, change)
        if isinstance(x, float):
            return x * (scale or 1)
        return change(x) if x > 1 and (scale or (x in sizes and x > 3)) else x

    return [changed(x) for x in arguments]


def _distinct(x):
    """Shrinks each element of a tensor of floats by a factor of its own."""
    if not (torch.is_tensor(x) and x.is_floating_point()):
        return x
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
    return x.detach().clone().mul_(1 - noise / 2).requires_grad_(x.requires_grad)


def _calls(arguments, source, *, is_checked):
    """The arguments of each call, and whether it should need no new trace."""
    scale = source.choice([None, None, 0.75]) if is_checked else None
    yield _changed(arguments, lambda n: n, None), False
    yield _changed(arguments, lambda n: 2 * n, scale), False
    yield _changed(arguments, lambda n: 3 * n, scale and scale / 2), True
    if not is_checked:
        return
    yield _changed(arguments, lambda n: 2 * n + 1, scale and -scale), False
    yield _changed(arguments, lambda n: 2 * n + source.choice([0, 0, 0, 1, -1]), scale), False
    for small in ([2, 3, 4], [0, 1, 2, 5]):
        yield _changed(arguments, functools.cache(lambda n, small=small: source.choice(small)), scale), False


def _inner_gradients(result, arguments):
    """Autograd's own backward ops then run inside the jitted function."""
    outputs, inputs = ([x for x in tensors_of(each) if x.requires_grad] for each in (result, arguments))
    seeds = [(torch.arange(y.numel()) % 5 - 1.5).view(y.shape).to(y.dtype) for y in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True) if outputs else result


def _as_function(op, sample, variant):
    """A function of the sample's tensors and numbers, and those arguments."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor) or type(x) in (int, float)]
    constants, plain, in_place = [None if at in places else x for at, x in enumerate(leaves)], op.op, op.inplace_variant

    def function(*arguments):
        given = iter(arguments)
        first, args, kwargs = tree_unflatten(
            [next(given) if at in places else x for at, x in enumerate(constants)], structure
        )
        if variant == "in place":
            return in_place(first.clone(), *args, **kwargs)
        result = plain(first, *args, **kwargs)
        return _inner_gradients(result, arguments) if variant == "inner gradient" else result

    return function, [leaves[at] for at in places]


def _observed(function, arguments, **options):
    """What `observe` gives, or the error."""

    def of_tensors(*tensors):
        given = iter(tensors)
        return function(*(next(given) if isinstance(x, torch.Tensor) else x for x in arguments))

    try:
        return observe(of_tensors, [x for x in arguments if isinstance(x, torch.Tensor)], "cpu", **options)
    except Exception as error:
        return error


def _check(op, sample, variant, dtype, backend, source, verdict):
    function, first = _as_function(op, sample, variant)
    if any(x.layout != torch.strided or x.numel() * 3**x.ndim > MOST_ELEMENTS for x in first if torch.is_tensor(x)):
        return
    jitted = tgrad.jit(function, backend=backend)
    library_calls, stats, history = spy_on_calls(jitted), functools.partial(tgrad.stats, jitted), []
    failures = jit_function_of(jitted)._profile.failures
    for arguments, is_covered in _calls(first, source, is_checked=not matches(op.full_name, UNCHECKED)):
        if matches(op.full_name, NEED_DISTINCT_ELEMENTS):
            arguments = list(map(_distinct, arguments))
        history.append([tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in arguments])
        label = f"{' -> '.join(map(str, history))}"[-300:]
        expected = _observed(function, arguments, differentiate=True)
        if isinstance(expected, Exception) and len(history) < 3:
            return
        traces, eager_calls = stats().traces, stats().eager_calls
        differentiate = not isinstance(expected, Exception)  # or else only the forward pass must raise alike
        expected = expected if differentiate else _observed(function, arguments, differentiate=False)
        got = _observed(jitted, arguments, differentiate=differentiate)
        if isinstance(expected, Exception) or isinstance(got, Exception):
            verdict.errors += 1
            if type(got) is not type(expected):
                described = (repr(x)[:200] if isinstance(x, Exception) else "a result" for x in (got, expected))
                verdict.differences.append(f"{label}: gives {', not '.join(described)}")
            continue

        def exact(arguments=arguments, differentiate=differentiate):
            truth = _observed(function, arguments, differentiate=differentiate, dtype=in_float64)
            return None if isinstance(truth, Exception) else truth

        values = "random_seed" not in library_calls and not matches(op.full_name, UNINITIALISED)
        if matches(op.full_name, UNINITIALISED_IF_EMPTY) and not arguments[0].numel():
            values = False
        if cause := difference(got, expected, exact, values=values, tolerance=TOLERANCES.get(dtype.to_real(), 0)):
            verdict.differences.append(f"{label}: {cause}")
        elif stats().eager_calls > eager_calls:
            if op.full_name not in listed_as_eager():
                verdict.differences.append(f"{label}: runs eagerly: {[*stats().eager_reasons][-1]}")
        else:
            verdict.calls += 1
            if is_covered and stats().traces > traces:
                verdict.retraces.append(f"{label}: {[*stats().retrace_reasons[-1:], *failures[:1]]}")


def sweep(op, *, backend="interpreter", dtype=torch.float32, variant="plain", samples=3, seed=0):
    verdict, source = Verdict(), random.Random(seed)
    if dtype in op.supported_dtypes("cpu") and not op.name.startswith("jiterator"):
        with quiet_and_unseeded():
            for sample, _ in cases(op, dtype, "cpu", samples, seed, variants=False):
                _check(op, sample, variant, dtype, backend, source, verdict)
    return verdict


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="interpreter", choices=("interpreter", "c", "triton"))
    parser.add_argument("--dtype", type=functools.partial(getattr, torch), default=torch.float32)
    parser.add_argument("--variant", default="plain", choices=("plain", "in place", "inner gradient"))
    parser.add_argument("--names", nargs="+", default=["*"], help="shell patterns")
    parser.add_argument("--samples", type=int, default=3, help="per entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--retraces", action="store_true", help="also print the traces that one trace could have spared"
    )
    options = vars(parser.parse_args(argv))
    names, shows_retraces, totals = options.pop("names"), options.pop("retraces"), collections.Counter()
    for op in entries(names):
        verdict = sweep(op, **options)
        totals.update(calls=verdict.calls, errors=verdict.errors)
        totals.update(differences=len(verdict.differences), retraces=len(verdict.retraces))
        for line in verdict.differences[:2]:
            print(f"{op.full_name} differs: {line}", flush=True)
        for line in verdict.retraces[:1] if shows_retraces else ():
            print(f"{op.full_name} retraces: {line}", flush=True)
    print(dict(totals))
    return int(totals["differences"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
