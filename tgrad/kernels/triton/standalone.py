"""Source text that lets generated kernels run under a plain TRITON_INTERPRET=1, with no tgrad to emulate them."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from tgrad.kernels.triton import expressions
from tgrad.kernels.triton.launches import TritonLaunch, module_source

_LIBDEVICE = '''\
class _Libdevice:
    """The interpreter has no libdevice, so torch stands in."""

    def __getattr__(self, name):
        def function(*operands):
            values = [torch.tensor(operand.handle.data) for operand in operands]
            result = operands[0] + operands[-1]  # a new block of the right shape
            result.handle.data[...] = getattr(torch, "round" if name == "rint" else name)(*values).numpy()
            return result

        return function

libdevice = _Libdevice()
'''
_RANGE = '''\
def range(start, stop, step, num_stages=None):
    """The interpreter's own loops count in Python integers, and in Triton 3.6 take no bound that is an argument."""
    start, stop, step = (x.handle.data.item() if isinstance(x, tl.tensor) else x for x in (start, stop, step))
    while start < stop:
        yield tl.full((), start, tl.int32 if stop < 2**31 else tl.int64)
        start += step
'''
_NO_PTX = '''\
def cuda_capability_geq(major):
    """The interpreter runs no PTX, even on a machine with a GPU."""
    return False
'''
_NVIDIA_ONLY = '''\
def _nvidia_only(**options):
    """Triton refuses these launch options on AMD's GPUs."""
    return {} if torch.version.hip else options
'''


def portable_options(launch: TritonLaunch) -> str:
    """The keyword arguments of a launch, for a file that may run on either maker's GPUs."""
    texts = {name: f"{name}={value}" for name, value in replace(launch, for_nvidia=True).options.items()}
    common = [text for name, text in texts.items() if name not in expressions.NVIDIA_OPTIONS]
    nvidia = [text for name, text in texts.items() if name in expressions.NVIDIA_OPTIONS]
    return f"{', '.join(common)}, **_nvidia_only({', '.join(nvidia)})"


def standalone_source(functions: Sequence[str]) -> tuple[str, str, str]:
    """The imports, the stand-ins that these kernels need in the interpreter, and the kernels with their helpers."""
    header, kernels = f"{module_source(functions)}\n\n".split("\n\n", 1)
    kernels = kernels.strip("\n").replace("tl.range(", "staged_range(")
    imports = f"import os\n\nimport torch\n{header.strip()}\n"
    if "libdevice." not in kernels:
        imports = "".join(line for line in imports.splitlines(keepends=True) if "libdevice" not in line)
    uses = {"libdevice.": _LIBDEVICE, "range(": _RANGE, "cuda_capability_geq(": _NO_PTX}
    stand_ins = [text for use, text in uses.items() if use in kernels]
    if "staged_range(" in kernels:
        imports += "from triton.language import range as staged_range\n"
        stand_ins.append("staged_range = range\n")
    block = "if INTERPRETED:\n\n" + textwrap.indent("\n".join(stand_ins), "    ") if stand_ins else ""
    imports += '\nINTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"\n'
    return imports, block, f"{kernels}\n\n\n{_NVIDIA_ONLY}"
