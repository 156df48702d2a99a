"""The package has no import cycle, and its folders import each other only in the order of the compiler's stages."""

import ast
import graphlib
from pathlib import Path

import pytest

import tgrad

PACKAGE = Path(tgrad.__file__).parent


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imported_by(module):
    """The modules of tgrad that `module` imports anywhere: inside functions and under TYPE_CHECKING too."""
    found = set()
    for statement in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(statement, ast.Import):
            found.update(alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            assert statement.level == 0, f"{module} has a relative import"
            for alias in statement.names:
                submodule = f"{statement.module}.{alias.name}"
                found.add(submodule if submodule in MODULES else statement.module)
    return found & MODULES.keys()


IMPORTS = {module: imported_by(module) for module in MODULES}

# Each part of the package may import those that it lists, and all that those may import.
BUILDS_ON = {
    "version": [],
    "errors": [],
    "policy": [],
    "torch_private": [],
    "ir": [],
    "rewrites": ["ir", "policy"],
    "autodiff": ["rewrites"],
    "frontend": ["autodiff", "errors", "torch_private"],
    "lifting": ["frontend"],
    "kernels": ["ir", "errors", "version"],
    "planner": ["kernels", "rewrites"],
    "loops": ["lifting"],
    "compile": ["loops", "planner"],
    "runtime": ["compile"],
    "_module": ["runtime"],
    "_jit": ["_module"],
    "transforms": ["_jit"],
    "tools": ["_jit"],
    "__init__": ["tools", "transforms"],
    "tools.cli": ["__init__"],
    "__main__": ["tools.cli"],
}


def part_of(module):
    if module.startswith("tgrad.tools.cli"):
        return "tools.cli"
    return "__init__" if module == "tgrad" else module.split(".")[1]


def importable_from(part):
    return {part}.union(*map(importable_from, BUILDS_ON[part]))


def test_no_import_cycle():
    try:
        graphlib.TopologicalSorter(IMPORTS).prepare()
    except graphlib.CycleError as error:
        pytest.fail("an import cycle: " + " imports ".join(reversed(error.args[1])))


def test_every_part_has_a_place_in_the_order():
    assert set(map(part_of, MODULES)) == set(BUILDS_ON)


def test_imports_follow_the_stages():
    against_the_order = [
        f"{module} imports {imported}"
        for module in sorted(IMPORTS)
        for imported in sorted(IMPORTS[module])
        if part_of(imported) not in importable_from(part_of(module))
    ]
    assert against_the_order == []
