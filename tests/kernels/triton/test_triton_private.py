"""The internals of Triton that tgrad relies on. A failure here says what a release changed and which module to adapt.

tests/kernels/triton/direct_launch_cases.py checks how they behave at a launch.
"""

import ast
import pkgutil
from pathlib import Path

import pytest
import triton

import tgrad

PACKAGE = Path(tgrad.__file__).parent
MAY_USE_INTERNALS = [PACKAGE / "kernels/triton/private", PACKAGE / "kernels/triton/without_gpu"]
PUBLIC = {"triton", "triton.__version__", "triton.OutOfResources", "triton.testing.do_bench"}

# For each module: what it reads or replaces, by the owner's name.
INTERNALS = {
    "private/driver.py": {
        "triton.knobs:build": "impl",
        "triton.runtime.driver:DriverConfig": "active",
    },
    "private/direct_launch.py": {
        "triton.knobs:runtime": "launch_enter_hook.calls launch_exit_hook.calls debug add_stages_inspection_hook",
        "triton.knobs:compilation": "instrumentation_mode",
        "triton.compiler:CompiledKernel": "run",
    },
    "private/interpret_mode.py": {
        "triton.knobs:runtime": "interpret scope",
        "triton.language": "core standard random",
        "triton.runtime.interpreter": "InterpretedFunction",
        "triton.runtime.jit": "JITFunction.run",
    },
    "without_gpu/emulation.py": {
        "triton.compiler": "code_generator",
        "triton.language.core": "is_builtin reduce associative_scan",
        "triton.language.extra.cuda": "libdevice",
        "triton.language.semantic:TritonSemantic": "to_tensor scalar_constant integer_promote_impl",
        "triton.language.standard": "_sum_combine _elementwise_max _elementwise_min",
        "triton.runtime.interpreter": "TensorHandle _get_np_dtype _patch_lang_core _patch_lang_tensor",
        "triton.runtime.interpreter:InterpreterBuilder": (
            "cast_impl unary_op binary_op create_add create_maxnumf create_minnumf create_clampf create_fcmpONE "
            "create_fma create_erf create_dot create_extern_elementwise create_assert create_masked_load "
            "create_masked_store create_atomic_rmw create_atomic_cas set_grid_dim set_grid_idx"
        ),
        "triton.runtime.jit": "mangle_type JITFunction.parse JITFunction.get_capture_scope",
    },
    "without_gpu/offline.py": {
        "triton.backends.compiler": "GPUTarget",
        "triton.backends.nvidia.compiler": "get_ptxas sm_arch_from_capability",
        "triton.knobs:nvidia": "cuobjdump.path",
        "triton.runtime:driver": "_active set_active",
    },
}


def exists(owner, name):
    try:
        pkgutil.resolve_name(f"{owner}.{name}" if ":" in owner else f"{owner}:{name}")
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("module", INTERNALS)
def test_triton_has_the_internals_that_a_module_uses(module):
    wanted = [(owner, name) for owner, names in INTERNALS[module].items() for name in names.split()]
    missing = [f"{owner}.{name}" for owner, name in wanted if not exists(owner, name)]
    assert not missing, f"Triton {triton.__version__} lacks {', '.join(missing)}. Adapt tgrad/kernels/triton/{module}."


def triton_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_module_uses_tritons_internals():
    others = [path for path in PACKAGE.rglob("*.py") if path.parent not in MAY_USE_INTERNALS]
    used = {(name, path.name) for path in others for name in triton_names(path) if name.partition(".")[0] == "triton"}
    assert used
    assert not {(name, file) for name, file in used if not name.startswith("triton.__version__") and name not in PUBLIC}
