"""Names and strings from the user's code stay text in generated source."""

import keyword

import pytest
import torch
from hypothesis import given, strategies

import tgrad
from tests.fuzz.generator import seeded
from tests.support import assert_like_eager, leaf
from tgrad.ir.printer import UniqueNames, as_comment
from tgrad.kernels.arguments import filled

HOSTILE = [
    "größe_重み🙂",
    "lambda",
    "'''\"\"\"",
    "*/ oops /*",
    "a\nraise SystemExit\r#error b\u2028c",
    "ends in a backslash\\",
    "trigraph??/",
    "<<0>> <<99>>",
    "@0@ @name@ @numbers@",
    "{0} {x} %s",
    "\udc80",
    "",
    "9" * 5000,
]
TAKEN = [
    "tl",
    "triton",
    "range",
    "i",
    "j_ok",
    "v1",
    "program",
    "n",
    "c",
    "out",
    "nan_max",
    "args",
    "tile",
    "int",
    "x_ptr",
]


def function_named(name, file, parameter="x"):
    namespace = {}
    source = f"def f({parameter}, /):\n    return sum({parameter}.values()).mul(1.5).amax(1)"
    exec(compile(source, file, "exec"), namespace)
    namespace["f"].__name__ = namespace["f"].__qualname__ = name
    return namespace["f"]


def test_hostile_names_and_files_compile_and_run(backend, device):
    everything = " ".join(HOSTILE[:-1]).replace("/", "")
    function = function_named(everything, f"/{everything}")
    assert_like_eager(function, ({name: leaf(5, 6) for name in HOSTILE},), backend, device)


def test_names_that_generated_code_uses_are_not_captured(backend, device):
    namespace = {}
    exec(f"def nan_max({', '.join(TAKEN)}):\n    return ({' - '.join(TAKEN)}).amax(1)", namespace)
    assert_like_eager(namespace["nan_max"], [torch.randn(5, 6) for _ in TAKEN], backend, device)


def code_of(source, comment):
    return [line for line in source.splitlines() if not line.lstrip().startswith(comment)]


@pytest.mark.parametrize("text", HOSTILE, ids=range(len(HOSTILE)))
@pytest.mark.parametrize(("target", "comment"), [("sm_90", "#"), ("cpu", "//")])
def test_text_changes_only_names_and_comments(text, target, comment):
    hostile, plain = (
        tgrad.explain(function_named(name, f"{name}.py"), ({name: torch.randn(5, 6)},), target=target).kernels[0].source
        for name in (text, "plain")
    )
    assert hostile.isascii()
    assert len(code_of(hostile, comment)) == len(code_of(plain, comment))
    assert not any(line.endswith(("\\", "??/")) for line in hostile.splitlines())
    if target != "cpu":
        compile(hostile, "kernel", "exec")


def test_a_module_may_name_its_parameters_anything(backend, device):
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * sum(self.parameters())

    module, x = Scaled(), torch.randn(6, device=device)
    for name in filter(None, HOSTILE):
        module.register_parameter(name, torch.nn.Parameter(torch.randn(6, device=device), requires_grad=False))
    torch.testing.assert_close(tgrad.jit(module, backend=backend, strict=True)(x), module(x))


_TEXT = strategies.lists(strategies.sampled_from("<<>0_ aé重²/*\\?@'\"\n\r\0\x85")).map(
    "".join
) | strategies.sampled_from([*keyword.kwlist, "a", "a_2"])


@seeded(100)
@given(strategies.lists(_TEXT))
def test_any_text_gives_distinct_identifiers_and_one_inert_comment(wishes):
    names = UniqueNames()
    given_names = [names.new(wish) for wish in wishes]
    assert len(set(given_names)) == len(wishes)
    assert all(name.isascii() and name.isidentifier() and not keyword.iskeyword(name) for name in given_names)
    for comment in map(as_comment, wishes):
        assert comment.isascii() and comment.isprintable() and not {*"\\/*?@'\""} & {*comment}
        assert filled(comment, lambda _: "a number") == comment
