"""Writes the pickles of the tgrad that is imported. Those here came from commit 7c11bca, with torch 2.14:

git worktree add ../old 7c11bca
cp -r tests/pickles ../old/tests/
(cd ../old && python -m tests.pickles.make "$OLDPWD/tests/pickles/7c11bca")
"""

import functools
import pickle
import sys
from pathlib import Path

import torch

import tgrad
from tests.pickles.models import OPTIONS, everything

if __name__ == "__main__":
    objects = everything(functools.partial(tgrad.jit, **OPTIONS))
    Path(f"{sys.argv[1]}.pkl").write_bytes(pickle.dumps(objects))
    torch.save(objects, f"{sys.argv[1]}.pt")
