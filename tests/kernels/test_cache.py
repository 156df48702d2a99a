"""The on-disk cache under faults."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tgrad.kernels import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TGRAD_CACHE_DIR", str(tmp_path / "root"))
    return tmp_path / "root"


def fetch(name="a", content=b"built"):
    """What was loaded, and whether it had to be made."""
    made = []
    loaded = cache.fetch(name, lambda path: made.append(path.write_bytes(content)), Path.read_bytes)
    return loaded, bool(made)


def spawn(code, tmp_path):
    """Runs `code` beside the cache module alone, since importing torch would take most of the time."""
    script = f"import os, sys; from pathlib import Path; import cache\n{code}"
    return subprocess.Popen(
        [sys.executable, "-BSc", script],
        cwd=Path(cache.__file__).parent,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_an_entry_is_made_once():
    assert fetch() == (b"built", True)
    assert fetch(content=b"other") == (b"built", False)


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    fetch()
    monkeypatch.delenv("TGRAD_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert fetch() == (b"built", True)
    assert cache.folder().is_relative_to(tmp_path / "xdg" / "tgrad")


def test_keys_keep_their_parts_apart():
    assert len({cache.key("ab", "c"), cache.key("a", "bc"), cache.key("abc"), cache.key("\ud800")}) == 4


@pytest.mark.parametrize("file", ["a", "a.sha256"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "missing"])
def test_a_damaged_entry_is_rebuilt(file, damage):
    fetch()
    path = cache.folder() / file
    content = path.read_bytes()
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes({"empty": b"", "truncated": content[:-1], "flipped": b"?" + content[1:]}[damage])
    assert fetch() == (b"built", True)
    assert fetch() == (b"built", False)


def test_one_entry_cannot_stand_in_for_another():
    fetch("a", b"first")
    for suffix in ("", ".sha256"):
        (cache.folder() / f"a{suffix}").rename(cache.folder() / f"b{suffix}")
    assert fetch("b", b"second") == (b"second", True)


def test_an_entry_that_does_not_load_from_the_cache_loads_from_the_workspace():
    def load(path):
        if path.parent == cache.folder():
            raise PermissionError("mounted noexec")
        return path.read_bytes()

    fetch()
    assert cache.fetch("a", lambda path: path.write_bytes(b"again"), load) == b"again"


def test_a_failed_build_leaves_nothing():
    paths = []

    def make(path):
        paths.append(path)
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.fetch("a", make, Path.read_bytes)
    assert not paths[0].parent.exists()
    assert cache.summary().bytes == 0


RACER = """
cache.MAX_BYTES = 30_000  # Room for two of the four entries, so that evictions race too.
print(flush=True)
sys.stdin.read()
for k in range(24):
    content = bytes([k % 4]) * 10_000
    assert cache.fetch(str(k % 4), lambda path: path.write_bytes(content), Path.read_bytes) == content
"""


def test_eight_processes_racing(tmp_path):
    racers = [spawn(RACER, tmp_path) for _ in range(8)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 8
    assert not list(cache.folder().glob("*.partial"))


@pytest.mark.parametrize("moment", ["while building", "before the entry is in place", "before its checksum is"])
def test_a_kill(tmp_path, moment):
    code = f"""
def die_if(moment):
    if moment == {moment!r}:
        os.kill(os.getpid(), 9)
def replace(source, target, real=os.replace):
    die_if("before its checksum is" if target.suffix else "before the entry is in place")
    real(source, target)
os.replace = replace
cache.fetch("a", lambda path: (path.write_bytes(b"killed"), die_if("while building")), Path.read_bytes)
"""
    assert spawn(code, tmp_path).wait() == -signal.SIGKILL
    assert fetch() == (b"built", True)
    for litter in cache.folder().glob("*.partial"):
        os.utime(litter, (0, 0))
    fetch("b")
    assert sorted(os.listdir(cache.folder())) == ["a", "a.sha256", "b", "b.sha256"]


def failing(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_read_only_disk_still_serves_its_entries(monkeypatch):
    fetch("old")
    monkeypatch.setattr(os, "utime", failing(errno.EROFS))
    monkeypatch.setattr(tempfile, "mkstemp", failing(errno.EROFS))
    assert fetch("old") == (b"built", False)
    assert fetch("new") == fetch("new") == (b"built", True)


def test_a_full_disk(monkeypatch):
    def fdopen(descriptor, mode):
        os.write(descriptor, b"bu")
        os.close(descriptor)
        failing(errno.ENOSPC)()

    monkeypatch.setattr(os, "fdopen", fdopen)
    assert fetch() == (b"built", True)
    assert os.listdir(cache.folder()) == []


def test_a_folder_that_cannot_be_created(root):
    root.write_text("a file is in the way")
    with pytest.warns(RuntimeWarning, match="cannot be created"):
        assert fetch() == (b"built", True)


@pytest.mark.parametrize("umask", [0, 0o022])
def test_everything_is_private(root, umask):
    before = os.umask(umask)
    try:
        fetch()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in (root, *root.rglob("*"))] == [0] * 4


@pytest.mark.parametrize(("level", "mode"), [(".", 0o777), (".", 0o1777), (".", 0o770), ("..", 0o777)])
def test_nothing_is_loaded_from_a_folder_that_others_can_write(monkeypatch, level, mode):
    fetch(content=b"planted")
    monkeypatch.setattr(cache, "_is_own_group", lambda gid: False)
    (cache.folder() / level).chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert fetch() == (b"built", True)
    assert "other users can write" in str(cache.clear())
    assert (cache.folder() / "a").read_bytes() == b"planted"


def test_a_sticky_parent_is_safe(root):
    fetch()
    root.chmod(0o1777)
    assert fetch() == (b"built", False)


def test_nothing_is_loaded_from_the_folder_of_another_user(monkeypatch):
    fetch(content=b"planted")
    lstat = Path.lstat

    def foreign(path):
        status = lstat(path)
        return os.stat_result((*status[:4], os.geteuid() + 1, *status[5:])) if path == cache.folder() else status

    monkeypatch.setattr(Path, "lstat", foreign)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        assert fetch() == (b"built", True)


def test_an_entry_that_others_can_write_is_rebuilt():
    fetch(content=b"planted")
    (cache.folder() / "a").chmod(0o666)
    assert fetch() == (b"built", True)


def test_an_unsafe_temporary_folder_is_not_used(root, tmp_path, monkeypatch):
    shared = tmp_path / "shared"
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setattr(tempfile, "tempdir", str(shared))
    assert cache.fetch("a", lambda path: path.write_text(str(path)), Path.read_text).startswith(str(cache.folder()))
    root.chmod(0o777)
    with pytest.warns(RuntimeWarning), pytest.raises(PermissionError, match="other users can write"):
        fetch("b")


def test_the_least_recently_used_entries_go(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, name in enumerate("abc"):
        fetch(name, bytes(1000))
        os.utime(cache.folder() / name, (age, age))
    fetch("a")
    fetch("d", bytes(1000))
    assert {path.stem for path in cache.folder().iterdir()} == {"a", "c", "d"}
    assert cache.summary().bytes <= 3500


def test_summary_and_clear(root):
    assert cache.clear().entries == 0
    assert not root.exists()
    fetch("a")
    fetch("b")
    (root / "notes.txt").write_text("the user's own")
    assert "2 entries" in str(cache.summary())
    assert cache.clear().entries == 2
    assert (cache.summary().entries, cache.summary().bytes) == (0, 0)
    assert (root / "notes.txt").exists()
