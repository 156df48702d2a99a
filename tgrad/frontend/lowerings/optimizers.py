"""The fused optimizers and the ops of `GradScaler`, which write to whole lists of tensors.

A rule takes an op's arguments by name, and gives the new values of those that it writes, by name, and its "results".
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tgrad import ir
from tgrad.frontend.lowerings.arithmetic import addcdiv, addcmul, lerp
from tgrad.frontend.lowerings.registry import overloads, precise_dtype
from tgrad.frontend.schemas import Op, aten, tensors_in
from tgrad.ir import Node, Operand, Scalar
from tgrad.ir.strides import is_dense, same_layout

Written = Mapping[str, Node]
Rule = Callable[..., Mapping[str, Sequence[Node]]]
RULES: dict[Op, Rule] = {}


def _rule(*ops: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(overloads(ops), rule))
        return rule

    return register


def takes(op: Op, arguments: Mapping[str, Any]) -> bool:
    """Torch's fused kernels pair elements by their place in memory, and check little."""
    tensors = list(tensors_in(arguments))
    lists = [x for name, x in arguments.items() if isinstance(x, list) and x and name != "state_steps"]
    groups = list(zip(*lists, strict=False))
    return (
        all(len(x) == len(groups) for x in lists)
        and bool(groups or not isinstance(arguments["self"], list))
        and all(x.dtype in ir.DTYPES and (x.device == tensors[0].device or not x.ndim) for x in tensors)
        and all(_lie_alike(x, group[0]) for group in groups for x in group)
    )


def _lie_alike(x: torch.Tensor, first: torch.Tensor) -> bool:
    is_alike = (x.shape, x.dtype) == (first.shape, first.dtype) and same_layout(x.shape, x.stride(), first.stride())
    return is_alike and x.is_floating_point() and is_dense(x.shape, x.stride())


def _precise(x: Operand, param: Node) -> Node:
    """A hyperparameter or a step count, in the dtype that eager derives its coefficients in."""
    dtype = precise_dtype(param.dtype, param.device)
    return ir.cast(ir.reshape(x, ()), dtype) if isinstance(x, Node) else ir.full(x, (), dtype, param.device)


def _is_used(coefficient: Scalar) -> bool:
    """Eager skips a term whose coefficient is 0, and with it any infinity in that term."""
    return bool(coefficient != 0)


def _for_each_parameter(update: Callable[..., Written], **options: Any) -> dict[str, list[Node]]:
    """What the optimizers share: unscaling, `maximize`, and skipping the step after an overflow."""
    scale, found_inf, maximize = (options.pop(name) for name in ("grad_scale", "found_inf", "maximize"))
    lists = {name: options.pop(name) for name in [*options] if isinstance(options[name], list)}
    written: dict[str, list[Node]] = {}
    for at in range(len(lists["self"])):
        old = {name: tensors[at] for name, tensors in lists.items() if tensors}
        wide = {name: ir.widen(x) for name, x in old.items()}
        param, grad = wide.pop("self"), wide.pop("grads")
        new = {}
        if scale is not None:
            new["grads"] = grad = grad / ir.cast(ir.reshape(scale, ()), grad.dtype)
        new |= update(param, -grad if maximize else grad, **wide, **options)
        for name, value in new.items():
            value = ir.cast(value, old[name].dtype)
            if found_inf is not None:
                value = ir.where(ir.eq(ir.reshape(found_inf, ()), 1), old[name], value)
            written.setdefault(name, []).append(value)
    return written


def _adam(
    param: Node,
    grad: Node,
    *,
    exp_avgs: Node,
    exp_avg_sqs: Node,
    state_steps: Node,
    max_exp_avg_sqs: Node | None = None,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    decoupled: bool,
) -> Written:
    rate, step = _precise(lr, param), _precise(state_steps, param)
    if _is_used(weight_decay) and decoupled:
        param = param * ir.cast(1 - rate * weight_decay, param.dtype)
    elif _is_used(weight_decay):
        grad = grad + param * weight_decay
    mean = lerp(exp_avgs, grad, ir.full_like(grad, 1 - beta1, ()))
    square = exp_avg_sqs * beta2 + (1 - beta2) * grad * grad
    new = {"exp_avgs": mean, "exp_avg_sqs": square}
    if amsgrad and max_exp_avg_sqs is not None:
        new["max_exp_avg_sqs"] = square = ir.maximum(max_exp_avg_sqs, square)
    first_correction, second_correction = (1 - ir.power(_precise(beta, param), step) for beta in (beta1, beta2))
    denominator = ir.sqrt(square) / ir.cast(ir.sqrt(second_correction), param.dtype) + eps
    return new | {"self": param - ir.cast(rate / first_correction, param.dtype) * mean / denominator}


def _sgd(
    param: Node,
    grad: Node,
    *,
    momentum_buffer_list: Node | None = None,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> Written:
    new = {}
    if _is_used(weight_decay):
        grad = grad + param * weight_decay
    if momentum_buffer_list is not None:
        velocity = grad if is_first_step else momentum_buffer_list * momentum + grad * (1 - dampening)
        new["momentum_buffer_list"] = velocity
        grad = grad + velocity * momentum if nesterov else velocity
    return new | {"self": param - grad * ir.cast(_precise(lr, param), param.dtype)}


def _adagrad(
    param: Node,
    grad: Node,
    *,
    state_sums: Node,
    state_steps: Node,
    lr: Operand,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> Written:
    if _is_used(weight_decay):
        grad = grad + param * weight_decay
    rate = _precise(lr, param) / (1 + (_precise(state_steps, param) - 1) * lr_decay)
    total = state_sums + grad * grad
    return {"state_sums": total, "self": param - ir.cast(rate, param.dtype) * grad / (ir.sqrt(total) + eps)}


_rule(aten._fused_adam_)(functools.partial(_for_each_parameter, _adam, decoupled=False))
_rule(aten._fused_adamw_)(functools.partial(_for_each_parameter, _adam, decoupled=True))
_rule(aten._fused_sgd_)(functools.partial(_for_each_parameter, _sgd))
_rule(aten._fused_adagrad_)(functools.partial(_for_each_parameter, _adagrad))


def _with_scalars_in_a_tensor(
    function: Callable[..., Node], name: str, self: list[Node], tensor1: list[Node], tensor2: list[Node], scalars: Node
) -> dict[str, list[Node]]:
    rows = enumerate(zip(self, tensor1, tensor2, strict=True))
    values = [ir.cast(ir.select(scalars, 0, at), ir.widen(x).dtype) for at, x in enumerate(self)]
    return {name: [function(*map(ir.widen, row), values[at]) for at, row in rows]}


for _function in (addcdiv, addcmul):
    for _suffix, _name in (("_", "self"), ("", "results")):
        _op = getattr(aten, f"_foreach_{_function.__name__}{_suffix}").Tensor
        _rule(_op)(functools.partial(_with_scalars_in_a_tensor, _function, _name))


def _is_finite(x: Node) -> Node:
    return ir.absolute(x) < math.inf


@_rule(aten._amp_foreach_non_finite_check_and_unscale_)
def _unscale(self: Sequence[Node], found_inf: Node, inv_scale: Node) -> dict[str, list[Node]]:
    grads, factor = list(map(ir.widen, self)), ir.reshape(inv_scale, ())
    flags = [ir.cast(~_is_finite(grad), found_inf.dtype) for grad in grads if grad.numel != 0]
    if flags:
        each = ir.concat([ir.reshape(ir.reduce_max(flag, range(flag.ndim)), (1,)) for flag in flags], 0)
        found_inf = ir.where(ir.reshape(ir.reduce_max(each, (0,)), ()) > 0, 1, found_inf)
    return {"self": [grad * ir.cast(factor, grad.dtype) for grad in grads], "found_inf": [found_inf]}


@_rule(aten._amp_update_scale_)
def _update_scale(
    self: Node,
    growth_tracker: Node,
    found_inf: Node,
    scale_growth_factor: float,
    scale_backoff_factor: float,
    growth_interval: int,
) -> dict[str, list[Node]]:
    overflowed, successes = ir.ne(ir.reshape(found_inf, ()), 0), ir.reshape(growth_tracker, ()) + 1
    is_due, scale = ir.eq(successes, growth_interval), ir.cast(self, torch.float64)
    grown, shrunk = (ir.cast(scale * factor, self.dtype) for factor in (scale_growth_factor, scale_backoff_factor))
    new_scale = ir.where(overflowed, shrunk, ir.where(is_due & _is_finite(grown), grown, self))
    tracker = ir.reshape(ir.where(overflowed | is_due, 0, successes), growth_tracker.shape)
    return {"self": [new_scale], "growth_tracker": [tracker]}
