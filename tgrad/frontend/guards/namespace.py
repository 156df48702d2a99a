"""The attributes of one instance, class or module, and what is known about the reads of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch

from tgrad.frontend.guards.changes import Change, is_unchanged, write_attribute, write_class_attribute, write_item
from tgrad.frontend.guards.values import MISSING, slot

BOOKKEEPING = ("__", "_abc_")  # how the names start that Python keeps in classes and modules
MODULE_TABLES = frozenset(vars(torch.nn.Module()))
# Not worth a test on every class and module. A hook's options go with its id.
IGNORED_NAMES = {"__dict__", "__module__", "__doc__", "_non_persistent_buffers_set"} | {
    name for name in MODULE_TABLES if name.endswith(("_with_kwargs", "_always_called"))
}


@dataclass(eq=False)
class Namespace:
    """The attributes of an instance, a class or a module."""

    live: Any
    prefix: str
    var: str
    is_shared: bool = False  # of a class or module, and so a constant in the guard
    is_library: bool = False
    ignored: frozenset[str] = frozenset()  # tgrad's own, on a function that it wraps
    before: dict[str, Any] = field(init=False)
    followed: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)  # looked up in this very namespace, present or not
    kind: type | None = None  # of the instance
    owner: Any = None  # the class or the instance whose attributes these are
    names: set[str] | None = None  # the loose names that apply; none if it is only some code's globals
    is_open: bool = False  # all of its attributes matter

    def __post_init__(self) -> None:
        self.before = self.live.copy()
        self.followed |= self.ignored

    @property
    def is_class(self) -> bool:
        return type(self.live) is MappingProxyType

    @property
    def is_tensor(self) -> bool:
        return self.kind is not None and issubclass(self.kind, torch.Tensor)

    def changes(self, assigned: set[str]) -> Iterator[Change]:
        """The attributes that are not as they were before the call."""
        if self.kind is not None and type(self.owner) is not self.kind:
            yield Change(f"{self.prefix}__class__")
        elif self.kind is not None and "__dict__" in assigned and slot(self.owner, "__dict__") is not self.live:
            yield Change(f"{self.prefix}__dict__")
        if self.is_shared:
            named = self.live if self.is_open else self.live.keys() & (self.read | (self.names or set()))
            keys = self.followed | {key for key in named if not key.startswith(BOOKKEEPING)}
        else:
            keys = self.before.keys() | self.live.keys()
        keys -= self.ignored
        changed = {key for key in keys if not is_unchanged(self.live.get(key, MISSING), self.before.get(key, MISSING))}
        write = write_class_attribute if self.is_class else write_item if self.is_shared else write_attribute
        for key in (key for key in self.before | self.live if key in changed) if changed else ():
            # Torch's own state is not guarded in full. What no code here assigns, another thread has changed.
            is_named = key in self.followed or key in self.read or key in (self.names or ())
            is_own = self.is_open or (is_named and key in assigned)
            own = write if is_own and not self.is_library else None
            owner, old, new = self.live if self.owner is None else self.owner, self.before, self.live
            values = old.get(key, MISSING), new.get(key, MISSING)
            yield Change(f"{self.prefix}{key}", own, owner, key, *values, is_owner_fixed=self.is_shared)


@dataclass
class LooseNames:
    """The attributes that code has read from objects which could not be told."""

    read: set[str] = field(default_factory=set)
    read_by_user: set[str] = field(default_factory=set)  # only these apply to the modules of libraries
    maybe_absent: set[str] = field(default_factory=set)  # the object may have lacked it, with no error
    called: set[str] = field(default_factory=set)
    of_tensors: set[str] = field(default_factory=set)
    of_classes: set[str] = field(default_factory=set)  # methods that C code may have looked up
