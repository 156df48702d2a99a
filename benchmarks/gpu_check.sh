#!/usr/bin/env bash
# Runs the tests and then the race on this machine's GPU, with its own python3, and installs nothing.
#
#     benchmarks/gpu_check.sh [OUTPUT_FOLDER]
#
# Leaves machine.log, tests.log, race.log and race.json in the folder (default: build/gpu).
# STAGES picks from "tests race". JOBS sets the number of processes. TEST_ARGS and RACE_ARGS are passed on.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/build/gpu}
mkdir -p "$out" && out=$(cd "$out" && pwd) && cd "$root" || exit 1
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

cores=$(env -u OMP_NUM_THREADS nproc) # which would report that variable instead
jobs=${JOBS:-$((cores < 16 ? cores : 16))}
read -ra test_args <<<"${TEST_ARGS:-}"
read -ra race_args <<<"${RACE_ARGS:-}"

python3 - <<'PYTHON' 2>&1 | tee "$out/machine.log" || exit 1
import sys
import torch

if not torch.cuda.is_available():
    sys.exit(f"{sys.executable} has torch {torch.__version__}, which sees no GPU")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Python {sys.version.split()[0]}")
PYTHON

tests() {
    local parallel=()
    if python3 -c "import xdist" 2>/dev/null; then parallel=(-n "$jobs" --dist worksteal); fi
    python3 -m pytest -q --tb=short --durations=10 "${parallel[@]}" "${test_args[@]}"
}

race() {
    python3 -m benchmarks.race --device cuda --prepare "$jobs" --json "$out/race.json" "${race_args[@]}"
}

# A stage that fails does not stop the next.
status=0
for stage in ${STAGES:-tests race}; do
    case $stage in
    tests | race) "$stage" 2>&1 | tee "$out/$stage.log" || status=1 ;;
    *) echo "unknown stage '$stage': choose from tests, race" >&2 && exit 2 ;;
    esac
    echo "$stage ended after $SECONDS s in all"
done
exit $status
