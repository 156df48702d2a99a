"""The `tgrad` command. It exits with 0 on success, 1 on a failure and 2 on a mistake in its arguments."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import tgrad
from tgrad.kernels import cache
from tgrad.kernels.triton.backend import TARGETS
from tgrad.runtime.backends import BACKENDS
from tgrad.tools.calling import Invocation, check_count
from tgrad.tools.cli.demo import demo
from tgrad.tools.cli.doctor import doctor
from tgrad.tools.cli.subjects import DTYPES, INPUTS_HELP, free_axes, load_function, make_inputs
from tgrad.tools.display import show, text
from tgrad.tools.gradcheck.numerics import check_tolerances


def _subject(options: argparse.Namespace) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    torch.manual_seed(0)
    fn, dtype = load_function(options.function), DTYPES[options.dtype]
    if isinstance(module := getattr(fn, "__self__", fn), torch.nn.Module):
        module.to(options.device, dtype)
    return fn, *make_inputs(options.inputs, dtype, options.device)


def _explain(options: argparse.Namespace) -> bool:
    fn, args, kwargs = _subject(options)
    free = None if options.free is None else free_axes(options.free)
    report = tgrad.explain(fn, args, kwargs=kwargs, free=free, target=options.target, order=options.order)
    report.show(graphs=options.graphs, sources=options.sources, resources=options.resources)
    if options.html:
        report.save(options.html)
    return True


def _check(options: argparse.Namespace) -> bool:
    tolerances = {name: getattr(options, name) for name in ("eps", "atol", "rtol", "nondet_tol")}
    check_tolerances(**tolerances)
    check_count("--order", options.order, 0)
    fn, args, kwargs = _subject(options)
    comparison = tgrad.compare(fn, args, kwargs=kwargs, backend=options.backend)
    comparison.show()
    if not (comparison.ok and options.order):
        return comparison.ok
    # A function that detaches its result has no gradient to compare, and the differences are what shows that.
    names, given = [row.name for row in comparison.rows], Invocation.of(fn, args, kwargs).tensors
    should_flow = any(x.requires_grad for x in given) and any(name.startswith("output") for name in names)
    if should_flow or any(name.startswith("gradient") for name in names):
        how = {"backend": options.backend, "order": options.order, "fast_mode": not options.full}
        tgrad.gradcheck(fn, args, kwargs=kwargs, **how, **tolerances)
        show(text(f"Gradients to order {options.order} match finite differences", "bold green"))
    else:
        show(text("No gradient was checked, because no result depends on a tensor that requires grad", "yellow"))
    return True


def _bench(options: argparse.Namespace) -> bool:
    fn, args, kwargs = _subject(options)
    against = ["eager"] if options.no_compile else ["eager", "torch.compile"]
    result = tgrad.benchmark(
        fn, args, kwargs=kwargs, backend=options.backend, against=against, sizes=options.sizes, rounds=options.rounds
    )
    result.show()
    if options.json:
        result.save(options.json)
    if options.plot:
        result.plot(options.plot)
    return True


def _export(options: argparse.Namespace) -> bool:
    fn, args, kwargs = _subject(options)
    free = None if options.free is None else free_axes(options.free)
    output = options.output or f"{options.function.rpartition(':')[2].replace('.', '_')}_kernels.py"
    print(f"wrote {tgrad.export(fn, args, output, kwargs=kwargs, free=free, target=options.target)}")
    return True


def _cache(options: argparse.Namespace) -> bool:
    summary = cache.clear() if options.action == "clear" else cache.summary()
    print(f"cleared {summary}" if options.action == "clear" and not summary.problem else summary)
    return not summary.problem


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tgrad", description="A JIT autograd compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=f"tgrad {tgrad.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, summary: str, *, on_function: bool = False) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        sub = commands.add_parser(name, help=summary, description=summary, formatter_class=style)
        sub.set_defaults(run=run)
        sub.add_argument("-v", "--verbose", action="store_true", help="show tgrad's log, and a traceback on failure")
        if on_function:
            sub.epilog = INPUTS_HELP
            sub.add_argument("function", metavar="file.py:function", help="a function or a module in that file")
            sub.add_argument("inputs", nargs="*", help="see below")
            sub.add_argument("--dtype", choices=["f16", "bf16", "f32", "f64"], default="f32")
            sub.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
        return sub

    command("demo", lambda _: demo(), "compile a function, show its kernels, run them and check them")
    command("doctor", lambda _: doctor(), "versions, devices and a self-test of each back end, for a bug report")
    sub = command("cache", _cache, "show or clear the cache of built kernels")
    sub.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    sub = command("explain", _explain, "what a function compiles to", on_function=True)
    sub.add_argument("--target", choices=[*TARGETS, "cpu"], help="needs no such device")
    sub.add_argument("--order", type=int, default=1, help="how many backward passes to plan")
    sub.add_argument("--free", action="append", metavar="ARGUMENT:AXES", help="axes to make symbolic, as for export")
    sub.add_argument("--graphs", action="store_true", help="also print the graphs")
    sub.add_argument("--sources", action="store_true", help="also print the kernels")
    sub.add_argument("--resources", action="store_true", help="also print registers, spills and shared memory")
    sub.add_argument("--html", metavar="FILE", help="write all of it as one page")
    sub = command("check", _check, "compare with eager, then with finite differences", on_function=True)
    sub.add_argument("--backend", choices=BACKENDS)
    sub.add_argument("--order", type=int, default=1, help="of the finite differences; 0 leaves them out")
    sub.add_argument("--eps", type=float, default=1e-6, help="the step of the finite differences")
    sub.add_argument("--atol", type=float, help="their absolute tolerance; by default it follows the dtype")
    sub.add_argument("--rtol", type=float, help="their relative tolerance; by default it follows the dtype")
    sub.add_argument("--nondet-tol", type=float, default=0.0, help="how far two backward passes may differ")
    sub.add_argument("--full", action="store_true", help="check the whole Jacobian, not random projections of it")
    sub = command("bench", _bench, "time and memory against eager and torch.compile", on_function=True)
    sub.add_argument("--backend", choices=BACKENDS)
    sub.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    sub.add_argument("--rounds", type=int, default=15)
    sub.add_argument("--sizes", type=int, nargs="+", metavar="N", help="sweep the leading dimension")
    sub.add_argument("--json", metavar="FILE")
    sub.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    sub = command("export", _export, "write the Triton kernels as a file that needs no tgrad", on_function=True)
    sub.add_argument("-o", "--output", metavar="FILE", help="by default FUNCTION_kernels.py")
    sub.add_argument("--target", choices=list(TARGETS), help="the GPU to choose block sizes for")
    sizes = sub.add_mutually_exclusive_group()
    sizes.add_argument(
        "--free",
        action="append",
        metavar="ARGUMENT:AXES",
        help="axes whose size may change, as x:0,1 or x:0=batch,1=time; may be repeated. By default, the leading one",
    )
    sizes.add_argument("--fixed", action="store_const", const=[], dest="free", help="fix every shape")
    return parser


def _message(error: Exception) -> str:
    """With the innermost line of the user's own code, if the error came from there."""
    libraries = tuple(str(Path(module.__file__ or "").parent) + os.sep for module in (tgrad, torch, os))
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((*libraries, "<"))]
    if frames:
        return f"{frames[-1].filename}:{frames[-1].lineno}: {type(error).__name__}: {error}"
    return str(error) or type(error).__name__


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("tgrad").setLevel(logging.DEBUG)
    try:
        return 0 if options.run(options) else 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(traceback.format_exc() if options.verbose else f"tgrad: {_message(error)}", file=sys.stderr)
        return 1
