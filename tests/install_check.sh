#!/usr/bin/env bash
# Installs the committed tgrad from a wheel and from a git URL, and runs the demo and the C back end from each,
# outside the checkout. Its dependencies come from the Python that is given.
set -euo pipefail

python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT && cd "$work"

git clone --quiet "$root" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone && rm -rf clone
for source in wheels/*.whl "git+file://$root"; do
    rm -rf site && "$python" -m pip install --quiet --no-deps --target site "$source"
    PYTHONPATH=$work/site "$python" -c "import tgrad; assert tgrad.__file__.startswith('$work/site'), tgrad.__file__"
    PYTHONPATH=$work/site "$python" -m tgrad demo >/dev/null
    PYTHONPATH=$work/site "$python" -m tgrad doctor >/dev/null
    echo "runs when installed from $source"
done
