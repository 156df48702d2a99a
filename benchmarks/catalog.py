"""Every workload that can be asked for by name. `WORKLOADS` alone is the default set."""

from benchmarks.field_workloads import FIELD
from benchmarks.held_out_workloads import HELD_OUT
from benchmarks.workloads import WORKLOADS

CATALOG = WORKLOADS | FIELD | HELD_OUT

# What an error message offers. The held-out functions appear only as their group, so that a typo does not reveal them.
CHOICES = [*dict.fromkeys(make.group for make in CATALOG.values()), *WORKLOADS, *FIELD]
