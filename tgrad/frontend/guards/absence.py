"""The tests that no attribute has appeared which the code would see."""

from __future__ import annotations

from collections import defaultdict

from tgrad.frontend.guards.lookup import class_member
from tgrad.frontend.guards.namespace import IGNORED_NAMES, LooseNames, Namespace
from tgrad.frontend.guards.script import Script
from tgrad.frontend.guards.values import MISSING

_NEVER_HIDDEN = IGNORED_NAMES | {"__class__"}
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_PROTOCOLS = (
    "new init del call get set delete getattr getattribute setattr delattr dir eq ne lt le gt ge hash bool str repr "
    "format bytes len length_hint contains iter next reversed getitem setitem delitem missing enter exit neg pos abs "
    "invert int float complex index round trunc floor ceil instancecheck subclasscheck torch_function array"
)
# Python looks these up on a class without any code naming them, and makes do if they are absent.
_OPTIONAL_METHODS = {
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{side}{name}__" for side in ("", "r", "i") for name in _OPERATORS.split()),
}


def test_absent_names(script: Script, spaces: dict[int, Namespace], classes: list[type], loose: LooseNames) -> None:
    """`spaces` are keyed by the ids of their owners."""
    loose_names = loose.read | loose.called
    hidden_by_library = _names_that_hide(spaces, classes, loose_names | loose.of_classes)
    provided: dict[type, set[str]] = {}  # the loose names that the instances of each class inherit
    same_members = _compare_members(script, [each for each in spaces.values() if each.is_class and not each.is_library])
    for space in spaces.values():
        label = space.prefix.rstrip(".") or "the module"
        if space.is_open and not space.is_library:
            present = tuple(space.live if space.is_shared else space.before)
            script.compare(f"tuple({space.var})", "==", present, f"the attributes of {label}")
            continue
        names, unless = space.read | loose.maybe_absent, ""
        if space.kind is not None:
            if space.kind not in provided:
                candidates = loose_names | loose.of_tensors if space.is_tensor else loose_names
                bases = space.kind.__mro__
                provided[space.kind] = {name for name in candidates if class_member(bases, name) is not MISSING}
            names |= provided[space.kind]
        elif not space.is_class:
            for name in sorted(space.read - space.before.keys()):
                script.test(f"{name!r} not in {space.var}", space.prefix + name, "is now defined")
            names = loose_names if space.names is loose.read else set()
        elif space.is_library:
            names |= hidden_by_library[space]
        else:
            names |= loose_names | loose.of_classes | _OPTIONAL_METHODS
            unless = same_members
        script.test_absent(space.var, names - space.before.keys() - _NEVER_HIDDEN, space.live, label, unless)


def _compare_members(script: Script, classes: list[Namespace]) -> str:
    """A variable that says whether these classes have the members that they had. It is quicker than many lookups."""
    if classes:
        tables = ", ".join(f"*{space.var}" for space in classes)
        members = script.constant([name for space in classes for name in space.before])
        script.assign("same_members", f"[{tables}] == {members}", "a class")
    return "same_members"


def _names_that_hide(
    spaces: dict[int, Namespace], classes: list[type], names: set[str]
) -> defaultdict[Namespace, set[str]]:
    """For each class, those of `names` with which it would hide an attribute of a later class or of an instance."""
    hiding: defaultdict[Namespace, set[str]] = defaultdict(set)
    on_instances: defaultdict[type | None, set[str]] = defaultdict(set)
    for space in spaces.values():
        on_instances[space.kind] |= names & space.followed
    for kind in classes:
        hidden = set(on_instances[kind])
        for base in reversed(kind.__mro__):
            if id(base) in spaces:
                hiding[spaces[id(base)]] |= hidden
            hidden |= names.intersection(vars(base))
    return hiding
