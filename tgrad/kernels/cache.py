"""The on-disk cache of built code.

An entry is a file and a checksum beside it. Both are written atomically and compared before every use, so there are no
locks: whatever a race, a kill or a bad disk leaves behind is at worst a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MAX_BYTES = 256 * 2**20
_CHECKSUM = ".sha256"
_PARTIAL = ".partial"
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Summary:
    """What the cache holds. `problem` says why it is not in use, if it is not."""

    folder: Path
    entries: int
    bytes: int
    max_bytes: int
    problem: str | None

    def __str__(self) -> str:
        if self.problem:
            return f"{self.folder}: not in use, because {self.problem}"
        return f"{self.folder}: {self.entries} entries, {self.bytes / 2**20:.1f} of {self.max_bytes / 2**20:.0f} MiB"


def folder() -> Path:
    """Where entries live: a folder of their own, since everything in it may be deleted."""
    root = os.environ.get("TGRAD_CACHE_DIR")
    if not root:
        default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
        root = os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "tgrad")
    return Path(os.path.realpath(os.path.join(os.path.expanduser(root), "tgrad-kernels")))


def key(*parts: str) -> str:
    """A file name that stands for these strings."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def fetch(name: str, make: Callable[[Path], object], load: Callable[[Path], T]) -> T:
    """Returns `load(path)` of the entry `name`, first calling `make(path)` to write it if it is missing or damaged.

    `make` works in a private temporary folder. If the cache cannot keep the file, it is loaded from there, so the
    path may be gone once `load` returns. Raises OSError if there is no safe place to work in.
    """
    home = _open_folder()
    # Another process may evict an entry at any moment, and the disk may forbid running code.
    if home and _is_intact(home / name):
        with contextlib.suppress(OSError):
            os.utime(home / name)
        with contextlib.suppress(OSError):
            return load(home / name)
    with _workspace(home) as workspace:
        made = Path(workspace, name)
        make(made)
        if home:
            with contextlib.suppress(OSError):
                _store(home / name, made.read_bytes())
                return load(home / name)
        return load(made)


def summary() -> Summary:
    """Counts the entries, without creating anything."""
    home = folder()
    problem = _why_unsafe(home) if os.path.exists(home) else None
    files = {} if problem else _files(home)
    entries = sum(name + _CHECKSUM in files for name in files)
    return Summary(home, entries, sum(status.st_size for status in files.values()), MAX_BYTES, problem)


def clear() -> Summary:
    """Deletes every entry and returns what was there. Running programs keep the code that they have loaded."""
    before = summary()
    if not before.problem:
        for name in _files(before.folder):
            (before.folder / name).unlink(missing_ok=True)
    return before


def _open_folder() -> Path | None:
    home = folder()
    try:
        # Path.mkdir(parents=True) would leave the parents' modes to the umask.
        for level in (*reversed(home.parents), home):
            if not level.exists():
                level.mkdir(mode=0o700, exist_ok=True)
        problem = _why_unsafe(home)
        if not problem and home.stat().st_mode & 0o077:
            with contextlib.suppress(OSError):
                home.chmod(0o700)
    except OSError as error:
        problem = f"it cannot be created ({error.strerror})"
    if problem:
        warnings.warn(
            f"tgrad keeps no kernels in {home}, because {problem}. Each process will build its own. "
            "Set TGRAD_CACHE_DIR to a folder that only you can write to.",
            RuntimeWarning,
            stacklevel=1,
        )
    return None if problem else home


def _why_unsafe(path: Path, *, sticky_is_enough: bool = False) -> str | None:
    """Whoever can write to a folder, or to one above it, can replace the code in it, unless its sticky bit is set."""
    if not _has_unix_permissions():
        return None
    for level in (path, *path.parents):
        status = level.lstat()
        if _is_anothers(status):
            return f"{level} belongs to another user"
        protected = status.st_mode & stat.S_ISVTX and (sticky_is_enough or level != path)
        if _others_can_write(status) and not protected:
            return f"other users can write to {level}"
    return None


def _has_unix_permissions() -> bool:
    """Windows has access lists instead, and calls every file writable by all. No code is loaded from a cache there."""
    return hasattr(os, "geteuid")


def _is_anothers(status: os.stat_result) -> bool:
    return status.st_uid not in (0, os.geteuid())


def _others_can_write(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)))


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of their own, and make new folders writable by it."""
    import grp  # These two exist only on Unix, and tgrad must import everywhere.
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return gid == user.pw_gid and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _workspace(home: Path | None) -> tempfile.TemporaryDirectory[str]:
    try:
        system = Path(tempfile.gettempdir()).resolve()
        if problem := _why_unsafe(system, sticky_is_enough=True):
            raise PermissionError(problem)
        return tempfile.TemporaryDirectory(prefix="tgrad-", dir=system, ignore_cleanup_errors=True)
    except OSError:
        if not home:
            raise
        return tempfile.TemporaryDirectory(prefix="tgrad-", dir=home, ignore_cleanup_errors=True)


def _checksum(entry: Path, content: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + b"\0" + content).hexdigest().encode()


def _is_intact(entry: Path) -> bool:
    try:
        status = entry.lstat()
        is_exposed = _has_unix_permissions() and (_is_anothers(status) or _others_can_write(status))
        if is_exposed or not stat.S_ISREG(status.st_mode):
            return False
        return Path(f"{entry}{_CHECKSUM}").read_bytes() == _checksum(entry, entry.read_bytes())
    except OSError:
        return False


def _store(entry: Path, content: bytes) -> None:
    _trim(entry.parent, MAX_BYTES - len(content) - len(_checksum(entry, b"")))
    _write_atomically(entry, content)
    _write_atomically(Path(f"{entry}{_CHECKSUM}"), _checksum(entry, content))


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(suffix=_PARTIAL, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _files(home: Path) -> dict[str, os.stat_result]:
    files = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(home) as listing:
        for item in listing:
            with contextlib.suppress(FileNotFoundError):
                if not item.is_dir(follow_symlinks=False):
                    files[item.name] = item.stat(follow_symlinks=False)
    return files


def _trim(home: Path, max_bytes: int) -> None:
    """Deletes what killed writers left, and the least recently used entries beyond `max_bytes`."""
    files = _files(home)
    excess = sum(status.st_size for status in files.values()) - max_bytes
    abandoned = time.time() - _ABANDONED_AFTER_SECONDS
    for name in sorted(files, key=lambda name: files[name].st_mtime_ns):
        if name.endswith(_CHECKSUM) and name.removesuffix(_CHECKSUM) in files:
            continue
        is_leftover = name.endswith((_PARTIAL, _CHECKSUM))
        is_due = files[name].st_mtime < abandoned if is_leftover else excess > 0
        if is_due:
            for doomed in files.keys() & {name, name + _CHECKSUM}:
                (home / doomed).unlink(missing_ok=True)
                excess -= files[doomed].st_size
