"""The package has no import cycle, and its folders import each other only in the order of the compiler's stages."""

import ast
from pathlib import Path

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
