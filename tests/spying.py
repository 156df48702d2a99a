"""Finds out which library calls a jitted function makes."""

import dataclasses

import tgrad
from tests.support import gradients, moved
from tgrad import compile
from tgrad._jit import jit_function_of
from tgrad.ir.calls import LIBRARY, MATMUL


def spy_on_calls(jitted):
    """A list that gains the name of each library call that the function's programs make."""
    compiler, names = jit_function_of(jitted).compiler, []
    build = compiler.build

    def spy(job):
        nodes = compile.rewrite(job, dataclasses.replace(compiler.policy, by_size=False)).nodes
        names.extend(x.attrs.routine.name if x.op is LIBRARY else "matmul" for x in nodes if x.op in (LIBRARY, MATMUL))
        return build(job)

    compiler.build = spy
    return names


def library_calls(fn, args, device="cpu"):
    """Those of one forward and one backward pass."""
    jitted = tgrad.jit(fn, backend="interpreter", strict=True)
    names, inputs = spy_on_calls(jitted), moved(args, device)
    gradients(jitted(*inputs), inputs)
    return set(names)
