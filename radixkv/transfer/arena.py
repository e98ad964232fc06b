"""The host tier's memory."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from radixkv.core.sizes import format_size
from radixkv.core.slots import Bytes

_MADV_POPULATE_WRITE = 23  # Linux 5.14. The mmap module lacks it, and would hold the GIL.
_PREFAULT_BYTES = 8 << 20
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Arena:
    """One page-aligned mapping, faulted in in the background so that early saves are fast too."""

    def __init__(self, size_bytes: int) -> None:
        check_memory(size_bytes, "host_size")
        try:
            self._map = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ValueError(
                f"cannot map a host_size of {format_size(size_bytes)}: {error}"
            ) from None
        self.bytes: Bytes = np.frombuffer(self._map, np.uint8)
        self.unpin: Callable[[], object] | None = None
        """Set by whoever page-locks the arena for a GPU."""
        self._closing = False
        self._prefault = threading.Thread(target=self._fault_in, name="radixkv-arena", daemon=True)
        self._prefault.start()

    def close(self) -> None:
        """Return the memory to the system. No copy may still be running."""
        self._closing = True
        self._prefault.join()
        if self.unpin is not None:
            self.unpin()
        self._map.madvise(mmap.MADV_DONTNEED)

    def _fault_in(self) -> None:
        if sys.platform != "linux":
            return
        with suppress(OSError):  # A kernel without huge pages.
            self._map.madvise(mmap.MADV_HUGEPAGE)
        madvise = ctypes.CDLL(None).madvise
        madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        for at in range(0, len(self.bytes), _PREFAULT_BYTES):
            part = self.bytes[at : at + _PREFAULT_BYTES]
            if self._closing or madvise(part.ctypes.data, len(part), _MADV_POPULATE_WRITE):
                return


def check_memory(size_bytes: int, name: str) -> None:
    """Refuse a size that would end with the process being killed for lack of memory."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    if size_bytes > limit:
        raise ValueError(
            f"{name} is {format_size(size_bytes)}, but there is only {format_size(limit)} of memory"
        )
