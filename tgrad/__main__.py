"""`python -m tgrad`, which is the `tgrad` command."""

import sys

from tgrad.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
