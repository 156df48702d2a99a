"""Every use of a private torch API, so that a new release breaks things in one place."""

from __future__ import annotations

import torch

# One quick call for all device types: guards make it on every call.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
