"""The host tier's memory: private to a process, or a sealed memfd that a sidecar shares."""

import ctypes
import fcntl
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
    """One page-aligned mapping, faulted in in the background so that early copies are fast too."""

    def __init__(self, size_bytes: int, fd: int | None = None) -> None:
        """Map private memory, or else the memfd `fd`, which the arena then owns."""
        self.fd = fd
        try:
            flags = mmap.MAP_PRIVATE if fd is None else mmap.MAP_SHARED
            mapping = mmap.mmap(-1 if fd is None else fd, size_bytes, flags=flags)
        except OSError as error:
            self._close_fd()
            raise ValueError(
                f"cannot map a host_size of {format_size(size_bytes)}: {error}"
            ) from None
        with suppress(AttributeError, OSError):  # A system without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: Bytes = np.frombuffer(mapping, np.uint8)
        self.unlock: Callable[[], object] | None = None
        """Set by whoever page-locks the arena for a GPU."""
        self._closing = False
        self._prefault = threading.Thread(target=self._fault_in, name="radixkv-arena", daemon=True)
        self._prefault.start()

    @classmethod
    def allocate(cls, size_bytes: int, *, shared: bool) -> "Arena":
        check_memory(size_bytes, "host_size")
        if not shared:
            return cls(size_bytes)
        # A memfd has no name to leak and takes nothing from /dev/shm. The seals keep a client
        # from shrinking it, which would crash everyone else.
        fd = os.memfd_create("radixkv-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, size_bytes)
        fcntl.fcntl(
            fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        )
        return cls(size_bytes, fd)

    def close(self) -> None:
        """Let go of the memory. It is unmapped as soon as no view of it is left."""
        self._closing = True
        self._prefault.join()
        if self.unlock is not None:
            self.unlock()
        self.bytes = np.empty(0, np.uint8)
        self._close_fd()

    def _close_fd(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)

    def _fault_in(self) -> None:
        if sys.platform != "linux":
            return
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
