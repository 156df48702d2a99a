"""Guards: what a traced call depended on, and a fast check that a later call finds the same.

Watching the call:
  watcher        the profile hook that drives the rest
  hooks          installs that hook, and the trace hook
  shadow         follows a frame instruction by instruction, with a model of its value stack
  reads          what one operation reads, and which containers escape
  lookup         attribute lookup that runs none of the user's code
  builtin_calls  what a call into C reads, or why it forces an eager call
  calls          the effects of builtin functions, and the getters of torch's modes
  machinery      library functions that are refused, or not looked into
  bytecode       whose code a frame runs, and which names that code mentions
  uses           what that code does with a value: compares it, hands it on, or uses it as a key
  callables      the code that a call of a function, method, partial or module ends up in

Choosing the tests:
  reach          the objects that the call got at, and the test that each must pass
  containers     lists, dicts and sets: item by item, or whole
  attributes     the attributes that were read; with `namespace`, `native` and `absence`
  settings       torch's modes, the environment and log levels
  identity       which objects must stay the very same, and which must stay distinct
  caches         the keys and results of an lru_cache
  kinds          which objects are guarded by identity, which by structure, and which cannot be
  appends        the lists that a call only appends to
  changes        what the call changed, and how to repeat or undo that
  values         what is compared by value, and how to look inside everything else

Writing the guard:
  script         its lines
  codegen        their order, and loops over similar objects
  guard          the generated function, and why it missed
"""

from tgrad.frontend.guards.bytecode import Author, file_author, is_installed, own_line, user_line
from tgrad.frontend.guards.callables import definition_of
from tgrad.frontend.guards.guard import Guard
from tgrad.frontend.guards.hooks import Unwatched
from tgrad.frontend.guards.watcher import Watcher

__all__ = [
    "Author",
    "Guard",
    "Unwatched",
    "Watcher",
    "definition_of",
    "file_author",
    "is_installed",
    "own_line",
    "user_line",
]
