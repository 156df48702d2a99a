"""Guards the state outside any object: torch's modes, the environment and log levels."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable
from types import FrameType

import torch
import torch.utils.checkpoint
import torch.utils.weak

from tgrad.frontend.guards import calls
from tgrad.frontend.guards.script import Script
from tgrad.frontend.guards.values import is_value
from tgrad.torch_private import NOT_IN_ANY_AUTOCAST, is_any_autocast_enabled

_READS_ENVIRONMENT = type(os.environ).__getitem__.__code__
_READS_LOG_LEVEL = logging.Logger.isEnabledFor.__code__
_GETS_LOG_LEVEL = logging.Logger.getEffectiveLevel.__code__


class Settings:
    def __init__(self) -> None:
        self.getters: calls.Getters = {}  # for what the call read besides the modes, which are in every guard
        self._before = {name: get() for name, get in calls.SETTINGS.items()}
        self._any_autocast = is_any_autocast_enabled()
        # The device types whose autocast is guarded in full. For the rest, a guard tests only that it is off.
        self._autocast_devices = set(filter(torch.is_autocast_enabled, calls.AUTOCAST_DEVICES))
        if self._autocast_devices:
            self._autocast_devices |= calls.USUAL_DEVICES

    def stands_for(self, frame: FrameType) -> bool:
        """Whether the frame only reads a setting. If so, that is guarded in place of what the frame does."""
        code = frame.f_code
        if code is _READS_ENVIRONMENT:
            environment, key = frame.f_locals["self"], frame.f_locals["key"]
            self.getters[f"os.environ[{key!r}]"] = functools.partial(environment.get, key)
        elif code is _READS_LOG_LEVEL:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.getters[f"logging at level {level} to {logger.name}"] = functools.partial(logger.isEnabledFor, level)
        elif code is _GETS_LOG_LEVEL:
            logger = frame.f_locals["self"]
            self.getters[f"the level of the logger {logger.name}"] = logger.getEffectiveLevel
        else:
            return False
        return True

    def read_autocast(self, function_name: str, arguments: Iterable[object]) -> None:
        named_devices = set(function_name.split("_"))  # as in `is_autocast_xla_enabled`
        self._autocast_devices |= calls.USUAL_DEVICES | named_devices
        if function_name in ("is_autocast_enabled", "get_autocast_dtype"):
            for device in arguments:
                self._autocast_devices |= {device} if type(device) is str else calls.AUTOCAST_DEVICES

    def changed(self) -> str | None:
        return next((name for name, get in calls.SETTINGS.items() if get() != self._before[name]), None)

    def test_modes(self, script: Script) -> None:
        modes = calls.MODES | calls.autocast_getters(self._autocast_devices)
        for name, get in modes.items():
            script.test_value(f"{script.constant(get)}()", self._before[name], name)
        script.test_value(f"{script.constant(is_any_autocast_enabled)}()", self._any_autocast, "autocast")
        for device in sorted((calls.USUAL_DEVICES & NOT_IN_ANY_AUTOCAST) - self._autocast_devices):
            is_enabled = script.constant(torch.is_autocast_enabled)
            script.test_value(f"{is_enabled}({device!r})", False, f"autocast on {device}")

    def test_getters(self, script: Script) -> None:
        for name, get in self.getters.items():
            try:
                # Read after the call, so that a setting which it changes and puts back has its outside value.
                value = self._before[name] if name in self._before else get()
            except Exception:
                continue  # it takes arguments, so it is no getter
            if is_value(value):
                script.test_value(f"{script.constant(get)}()", value, name)
