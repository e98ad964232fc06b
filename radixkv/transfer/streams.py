"""All that page copies need from CUDA: a stream of their own, events, and a page-locked arena."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from radixkv.core.slots import Bytes, Offsets
from radixkv.transfer.arena import Arena

Marker: TypeAlias = "torch.cuda.Event | None"

logger = logging.getLogger(__name__)

_locking = threading.Lock()
_HOST_REGISTER_PORTABLE = 1  # Page-locked for every GPU, not only the current one.


class CopyStream:
    """Runs copies beside the engine's kernels. Each thread has its own stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._local = threading.local()

    @classmethod
    def for_device(cls, device: torch.device) -> "CopyStream | None":
        return cls(device) if device.type == "cuda" else None

    def page_lock(self, arena: Arena) -> None:
        with _locking, torch.cuda.device(self._device):
            if arena.unlock is not None:
                return
            runtime, address = torch.cuda.cudart(), arena.bytes.ctypes.data
            status = runtime.cudaHostRegister(address, len(arena.bytes), _HOST_REGISTER_PORTABLE)
            if not int(status):
                arena.unlock = partial(runtime.cudaHostUnregister, address)
                return
            logger.warning("CUDA cannot page-lock the host tier (%s), so copies are slower", status)
            with suppress(RuntimeError):  # The next kernel launch would be blamed for the failure.
                self.zeros((1, 1)).add_(1)

    def mark(self) -> Marker:
        event: Marker = torch.cuda.current_stream(self._device).record_event()
        return event

    @contextmanager
    def ordered(self, after: Marker) -> Iterator[None]:
        """Run the body's copies once `after` has passed, and wait for them to end."""
        if not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self._device)
        stream = self._local.stream
        stream.wait_event(after)
        try:
            # Inference mode, because only there may pages that were made in it be written.
            with torch.cuda.stream(stream), torch.inference_mode():
                yield
        finally:
            stream.synchronize()

    def zeros(self, shape: tuple[int, int]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.uint8, device=self._device)

    def index(self, ids: Offsets) -> torch.Tensor:
        return torch.from_numpy(ids).to(self._device, non_blocking=True)

    @staticmethod
    def copy(target: torch.Tensor | Bytes, source: torch.Tensor | Bytes) -> None:
        if isinstance(source, np.ndarray) and not source.flags.writeable:
            source = source.copy()  # As Flight delivers it. torch has no read-only tensors.
        torch.as_tensor(target).copy_(torch.as_tensor(source), non_blocking=True)
