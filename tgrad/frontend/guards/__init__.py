"""Guards: what a traced call depended on, and a fast check that a later call finds the same.

bytecode    whose code a frame runs, and which names that code can read
uses        what that code does with a value: compares it, hands it on, or uses it as a key
callables   the code that a call of a function, method, partial or module ends up in
calls       which calls into C a trace can stand in for, and torch's global state
values      what is compared by value, and how to look inside everything else
kinds       which objects are guarded by identity, which by structure, and which cannot be
attributes  which attributes matter, given the names seen so far
identity    which objects must stay the very same, because their address is used
caches      the keys and results of an lru_cache
reach       the objects that a call can get at, and the test that each must pass
guard       those tests as one generated function
watcher     the profile hook that drives the rest
"""

from tgrad.frontend.guards.bytecode import Origin, file_origin, user_line
from tgrad.frontend.guards.callables import definition_of
from tgrad.frontend.guards.guard import Guard
from tgrad.frontend.guards.watcher import Watcher

__all__ = ["Guard", "Origin", "Watcher", "definition_of", "file_origin", "user_line"]
