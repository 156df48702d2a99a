"""Each private name that tgrad/torch_private/ uses still exists in the installed torch.

The names are read from that package's source, so a new use is checked without being listed here.
"""

import ast
import pkgutil
import sys
from pathlib import Path

import pytest
import torch

FILES = sorted((Path(__file__).parents[2] / "tgrad" / "torch_private").glob("*.py"))
SOURCE = ast.parse("".join(path.read_text(encoding="utf-8") for path in FILES))


def leaf():
    return torch.ones(2, requires_grad=True)


class Function(torch.autograd.Function):
    pass


# The source does not say what type an argument has, so attributes of instances are listed, each with an example.
ON_INSTANCES = {
    "Tensor": (
        leaf,
        ["_version", "_is_zerotensor", "_backward_hooks", "_post_accumulate_grad_hooks", "_make_wrapper_subclass"],
    ),
    "sys": (lambda: sys, ["_current_frames", "_getframe"]),
    "Generator": (torch.Generator, ["_cdata"]),
    "Module": (torch.nn.Module, ["_parameters", "_buffers", "_modules", "_call_impl", "_get_backward_hooks"]),
    "OpOverload": (lambda: torch.ops.aten.add.Tensor, ["_schema", "_op_dk"]),
    "Function": (lambda: Function, ["_backward_cls"]),
    "FunctionCtx": (lambda: Function._backward_cls, ["maybe_clear_saved_tensors", "_register_hook_dict"]),
    "AddBackward0": (lambda: (leaf() + leaf()).grad_fn, ["_sequence_nr", "_input_metadata", "_saved_alpha"]),
    "ExpBackward0": (lambda: leaf().exp().grad_fn, ["_raw_saved_result"]),
    "fused attention's node": (
        lambda: torch.nn.functional.scaled_dot_product_attention(*[leaf().expand(1, 1, 4, -1).clone()] * 3).grad_fn,
        ["_saved_query", "_saved_key", "_saved_value", "_saved_scale", "_saved_is_causal", "_saved_dropout_p"],
    ),
    "torch.autograd.profiler": (lambda: torch.autograd.profiler, ["_is_profiler_enabled"]),
}


def full_name(expression, aliases):
    """The dotted path of an expression that starts at torch, or None."""
    if isinstance(expression, ast.Name):
        return aliases.get(expression.id)
    if isinstance(expression, ast.Attribute) and (owner := full_name(expression.value, aliases)):
        return f"{owner}.{expression.attr}"
    return None


def aliases_of_torch():
    """What each name stands for, after `from torch.x import y` or `y = torch.x.y`."""
    aliases = {"torch": "torch"}
    for statement in ast.walk(SOURCE):
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("torch"):
            aliases |= {alias.name: f"{statement.module}.{alias.name}" for alias in statement.names}
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and (path := full_name(statement.value, aliases)):
                aliases[target.id] = path
    return aliases


ALIASES = aliases_of_torch()
READS = [node for node in ast.walk(SOURCE) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
PATHS = {*ALIASES.values(), *filter(None, (full_name(read, ALIASES) for read in READS))}


def exists(path):
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True


def test_torch_has_every_private_name_that_tgrad_uses():
    missing = [path for path in sorted(PATHS) if not exists(path)]
    for owner, (example, names) in ON_INSTANCES.items():
        missing += [f"{owner}.{name}" for name in names if not hasattr(example(), name)]
    if missing:
        pytest.fail(f"torch {torch.__version__} lacks {', '.join(missing)}, which tgrad/torch_private/ uses")


def test_no_private_name_goes_unchecked():
    on_instances = {read.attr for read in READS if full_name(read, ALIASES) is None}
    private = {name for name in on_instances if name.startswith("_") and not name.endswith("__")}
    listed = {name for _, names in ON_INSTANCES.values() for name in names}
    assert private <= listed, f"add {sorted(private - listed)} to ON_INSTANCES"
