"""A byte that picks a file of pins, names or history, and then its contents.

Damage may lose what a file held, but never in silence, and it never changes it or stops a start.
"""

import tempfile
from itertools import product
from pathlib import Path

import radixkv
from radixkv.metrics.timeline_file import TimelineFile
from tests.formats.test_state_files import KEY_FILES, STATE_1

HISTORY_1, HISTORY_KEY = STATE_1.with_name("history-version-1"), bytes(range(100, 132))
FILES = list(product(("pins", "names", "history"), KEY_FILES))


def sample(name, kind):
    path = HISTORY_1 / kind if name == "history" else STATE_1 / kind / f"radixkv.{name}"
    return path.read_bytes()


def seeds():
    return [bytes([number]) + sample(*file) for number, file in enumerate(FILES)]


def check(data):
    if not data:
        return False
    (name, kind), contents = FILES[data[0] % len(FILES)], data[1:]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"radixkv.{name}").write_bytes(contents)
        opens = history_opens if name == "history" else state_opens
        return opens(Path(folder), kind, contents, sample(name, kind))


def state_opens(folder, kind, contents, saved):
    with radixkv.open("1MiB", folder, "16KiB", key_file=KEY_FILES[kind]) as store:
        is_whole = store.stats().state_problem is None
    assert is_whole == (contents == saved)
    return is_whole


def history_opens(folder, kind, contents, saved):
    """Each line stands alone, so those that are sound must survive the others."""
    (key_file := folder / "key").write_bytes(HISTORY_KEY)
    file = TimelineFile(folder, key_file if kind == "encrypted" else None)
    steps = file.load()
    file.close()
    header, *lines = contents.removesuffix(b"\n").split(b"\n")
    saved_header, *saved_lines = saved.splitlines()
    if header == saved_header:
        assert len(steps) == sum(line in saved_lines for line in lines)
    assert len(steps) == len(lines) or file.damage or file.failure
    return not (file.damage or file.failure)
