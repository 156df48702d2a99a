"""Looks inside a `functools.lru_cache`, which answers without running any code that a profile hook would see."""

from __future__ import annotations

import functools
import gc
from typing import Any

from tgrad.frontend.guards.script import Reached, Script

CACHED_FUNCTION = type(functools.cache(len))
_TESTED_ENTRIES = 8  # a small result, such as 0, may be the same object after the cache is filled again


def table_of(cache: Any) -> dict[Any, Any]:
    """From each key to its result, or in a bounded cache to an opaque link."""
    return [held for held in gc.get_referents(cache) if type(held) is dict and held is not vars(cache)][-1]


def results_of(cache: Any) -> list[Any]:
    table = table_of(cache)
    if cache.cache_info().maxsize is None:
        return list(table.values())
    # A bounded cache itself refers to the key and the result of each link.
    others = {id(table), id(vars(cache)), *map(id, table)}
    return [held for held in gc.get_referents(cache) if id(held) not in others]


def test_not_cleared(script: Script, cache: Reached) -> None:
    """Its newest entries must still be there, unless it is full and later misses may have pushed them out."""
    table, info = table_of(cache.obj), cache.obj.cache_info()
    if table:
        keys, held = map(script.constant, zip(*list(table.items())[-_TESTED_ENTRIES:], strict=True))
        live = script.constant(table)
        test = f"same((*map({live}.get, {keys}),), {held})"
        if info.maxsize is not None:
            test += f" or len({live}) == {info.maxsize} and {cache.var}.cache_info().misses > {info.misses}"
        script.test(test, f"the cache of {cache.name}", "was cleared")
