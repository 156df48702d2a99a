"""Matrix products that run inside kernels. A rewrite makes them after differentiation, so they need no derivative."""

from __future__ import annotations

import torch

from tgrad.ir.calls import matmul
from tgrad.ir.node import Kind, Node, Primitive, make


def contract(a: Node, b: Node, dtype: torch.dtype, is_implicit: bool, is_exact: bool = False) -> Node:
    """`a @ b`, summed in at least float32 and rounded to `dtype`.

    If it `is_implicit`, its result is a matrix that each reader computes a block at a time. Otherwise `a` is.
    If it `is_exact`, every kernel must give an element the same bits, because it is compared with its own maximum.
    """
    like = matmul(a, b)
    return make(CONTRACT, like.inputs, (dtype, is_implicit, is_exact), like.shape, dtype, differentiable=False)


CONTRACT = Primitive(
    "contract",
    Kind.CONTRACT,
    contract,
    lambda node, a, b: a.to(node.dtype) @ b.to(node.dtype),
    attributes="dtype is_implicit is_exact",
)


def float32_precision() -> str:
    """What the user allows products on a GPU: "tf32" or "ieee"."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def is_implicit_product(node: Node) -> bool:
    return node.op is CONTRACT and node.attrs.is_implicit
