"""The embedded store."""

import atexit
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from radixkv.core.arguments import whole_number
from radixkv.core.errors import DiskError
from radixkv.core.namespace import Identity
from radixkv.core.sizes import Size, format_size, parse_size
from radixkv.core.slots import slot_size
from radixkv.core.stats import Stats
from radixkv.tiers.cache import Cache
from radixkv.tiers.calls import Calls
from radixkv.tiers.disk.tier import DiskTier
from radixkv.tiers.driver import Driver
from radixkv.transfer.arena import Arena
from radixkv.transfer.workers import Workers

if TYPE_CHECKING:
    import torch

MAX_COPY_THREADS = 4
"""Counting the caller's. More than this compete with the engine for little more bandwidth."""

logger = logging.getLogger(__name__)


def open(
    host_size: Size = "1GiB",
    disk_path: str | os.PathLike[str] | None = None,
    disk_size: Size | None = None,
) -> "Store":
    """Open a store in this process, with a disk tier in the folder `disk_path` if that is given.

    Sizes are bytes, or text such as "512MiB". Without `disk_size`, a disk tier keeps the size that
    it has, and a new one takes 10 GiB.
    """
    host_bytes = parse_size(host_size, "host_size")
    disk_bytes = None if disk_size is None else parse_size(disk_size, "disk_size")
    if disk_path is None and disk_bytes:
        raise ValueError("disk_size needs a disk_path")
    if disk_path is not None and not (isinstance(disk_path, str | os.PathLike) and disk_path):
        raise ValueError(f"disk_path must be the path of a folder, not {disk_path!r}")
    arena = Arena(host_bytes)
    try:
        disk = DiskTier(Path(disk_path).expanduser().absolute(), disk_bytes) if disk_path else None
    except BaseException:
        arena.close()
        raise
    return Store(Driver(arena, disk))


class Store:
    """Host RAM and a disk, shared by every cache attached to it. Make one with `radixkv.open`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._calls = Calls()
        self._copiers = Workers(min(MAX_COPY_THREADS, os.cpu_count() or 1) - 1, "copy")
        atexit.register(self.close)

    def attach(
        self,
        pages: Sequence["torch.Tensor"],
        model: str,
        block_tokens: int = 16,
        *,
        layout: str = "",
        rank: int = 0,
        ranks: int = 1,
    ) -> Cache:
        """Return a cache over an engine's paged KV: tensors whose first dimension is the block.

        `model` must name the exact weights. `layout` must tell apart any two ways of arranging KV
        in pages of the same shapes and dtypes.
        """
        from radixkv.transfer.pages import Pages  # The first thing to need torch.

        if not isinstance(model, str) or not model:
            raise ValueError(f"model must be text that names the weights, not {model!r}")
        if not isinstance(layout, str):
            raise ValueError(f"layout must be text, not {layout!r}")
        block_tokens = whole_number(block_tokens, "block_tokens", minimum=1)
        rank, ranks = whole_number(rank, "rank"), whole_number(ranks, "ranks", minimum=1)
        if rank >= ranks:
            raise ValueError(f"rank must be below ranks ({ranks}), not {rank}")
        with self._calls.blocking():
            view = Pages(pages, self._driver.arena, self._copiers)
        needed, host_bytes = slot_size(view.block_bytes) * ranks, len(self._driver.arena.bytes)
        if needed > host_bytes:
            raise ValueError(
                f"one block of these pages takes {format_size(needed)}, "
                f"but host_size is only {format_size(host_bytes)}"
            )
        identity = Identity(model, layout, view.description, view.block_bytes, block_tokens, ranks)
        return Cache(self._driver, self._calls, view, identity, rank)

    def flush(self) -> None:
        """Make what was saved, and fits, durable on disk. Raises `DiskError` if it cannot."""
        with self._calls.blocking():
            self._calls.wait_for_saves()
            self._driver.flush()

    def stats(self) -> Stats:
        with self._calls.blocking():
            return self._driver.stats()

    def close(self) -> None:
        """Wait for calls in progress, flush, and free everything. A failed flush is only logged."""
        if not self._calls.close():
            return
        atexit.unregister(self.close)
        try:
            self._driver.flush()
        except DiskError as error:
            logger.warning("closing with blocks unwritten: %s", error)
        finally:
            self._copiers.close()
            self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
