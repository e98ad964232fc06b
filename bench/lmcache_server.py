"""The workload of transfer.py on LMCache's own server, at the fastest settings we found.

Run `python -m bench.lmcache_server SCRATCH_FOLDER` in an environment that has LMCache.
The last line of output is JSON. Loads include their lookup.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from uuid import uuid4

import tests.no_telemetry  # noqa: F401

os.environ.update(LMCACHE_LOG_LEVEL="ERROR")

import numpy as np
import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapter
from lmcache.v1.multiprocess.token_codec import pack_token_ids

HOST = "127.0.0.1"
LAYERS, BLOCKS, BLOCK_TOKENS = 32, 512, 16
SIZE = 1 << 30
ROUNDS, LOOKUPS = 5, 101
# Saves go through a temporary of one chunk. At the default 256 tokens it is 32 MiB, which malloc
# maps afresh each time, and saves are three times slower.
SMALL_CHUNKS = ("--chunk-size", "128")

random = np.random.default_rng(0)


def wait_for(done: Callable[[], object], pause: float = 1e-4) -> None:
    deadline = time.monotonic() + 90
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError("LMCache did not finish in 90 s")
        time.sleep(pause)


class Server:
    def __init__(self, cleanup: ExitStack, *options: str) -> None:
        with socket.create_server((HOST, 0)) as a, socket.create_server((HOST, 0)) as b:
            self.port, self.http_port = a.getsockname()[1], b.getsockname()[1]
        pool = f"lmcache_l1_pool_{uuid4().hex}"
        # The client copies to and from a shared pool, which beats copies made by the server.
        # ZMQ, the default, answers sooner than gRPC. More workers do not help one client.
        command = f"""server --host {HOST} --port {self.port} --http-host {HOST}
            --http-port {self.http_port} --l1-size-gb 2 --eviction-policy LRU --no-l1-use-lazy
            --supported-transfer-mode engine_driven --shm-name {pool} --disable-observability"""
        argv = [Path(sys.executable).with_name("lmcache"), *command.split(), *options]
        self.process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
        cleanup.callback(Path("/dev/shm", pool).unlink, missing_ok=True)
        cleanup.callback(self.stop)
        wait_for(self.ram_is_empty, 0.1)

    def stop(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()

    def ram_is_empty(self) -> bool:
        assert self.process.poll() is None, "the server exited"
        with suppress(ConnectionError), closing(HTTPConnection(HOST, self.http_port, 30)) as http:
            http.request("GET", "/status")
            status = json.load(http.getresponse())
            return status["storage_manager"]["l1_manager"]["total_object_count"] == 0
        return False


class Engine:
    """The scheduler's and the worker's adapter, called as LMCache's vLLM connector calls them."""

    def __init__(self, cleanup: ExitStack, server: Server, pages: list[torch.Tensor]) -> None:
        url = f"tcp://{HOST}:{server.port}"
        one_rank = adapter.ParallelStrategy(False, 1, 0, 1, 1, 1)
        common = (zmq.Context.instance(), "llama-3-8b", BLOCK_TOKENS, one_rank)
        config = {
            "lmcache.mp.mp_transfer_mode": "engine_driven",
            "lmcache.mp.nonblocking_lookup_status": False,  # Waiting is a little faster.
        }
        self.scheduler = adapter.LMCacheMPSchedulerAdapter([url], *common, extra_config=config)
        cleanup.callback(self.scheduler.shutdown)
        self.worker = adapter.LMCacheMPWorkerAdapter(url, *common, extra_config=config)
        cleanup.callback(self.worker.shutdown)
        layers = {str(i): layer for i, layer in enumerate(pages)}
        self.worker.register_kv_caches(layers, layout_hints={"kv_layout": "NHD"})
        self.pages, self.tokens = pages, pages[0].shape[1] * BLOCK_TOKENS

    def new_tokens(self) -> bytes:
        return pack_token_ids(random.integers(0, 128_000, self.tokens).tolist())

    def seconds(self, operation: Callable[..., None], *arguments: object) -> float:
        """Time one request. Ending it, which frees the locks that a lookup took, is not counted."""
        request, start = uuid4().hex, time.perf_counter()
        operation(request, *arguments)
        elapsed = time.perf_counter() - start
        if operation == self.lookup:
            self.scheduler.free_lookup_locks(arguments[0], 0, self.tokens, request)
        self.scheduler.end_session(request)
        self.scheduler.cleanup_lookup_result(request)
        time.sleep(0.01)  # Nothing waits for those replies, so let the server catch up.
        return elapsed

    def save(self, request: str, tokens: bytes, ids: list[int]) -> None:
        op = adapter.LoadStoreOp(tokens, [ids], 0, self.tokens)
        self.worker.submit_store_request(request, op, self.worker.create_recorded_event())
        assert self.worker.store_futures.pop(request).result(30)

    def lookup(self, request: str, tokens: bytes) -> None:
        self.scheduler.maybe_submit_lookup_request(request, tokens)
        wait_for(lambda: self.scheduler.check_lookup_result(request) is not None)
        assert self.scheduler.check_lookup_result(request) == self.tokens

    def load(self, request: str, tokens: bytes, ids: list[int]) -> None:
        self.lookup(request, tokens)
        op = adapter.LoadStoreOp(tokens, [ids], 0, self.tokens)
        self.worker.submit_retrieve_request(request, op, self.worker.create_recorded_event())
        assert self.worker.retrieve_futures.pop(request)[0].result(30)


def noise(layers: int, blocks: int, heads: int, width: int) -> list[torch.Tensor]:
    # K and V outermost: LMCache copies this layout with one pass fewer than blocks outermost.
    shape = (2, blocks, BLOCK_TOKENS, heads, width)
    pages = (torch.randint(-(2**15), 2**15, shape, dtype=torch.int16) for _ in range(layers))
    return [page.view(torch.bfloat16) for page in pages]


def checked_load(engine: Engine, tokens: bytes, saved: list[torch.Tensor], ids: list[int]) -> float:
    to_ids = random.permutation(BLOCKS).tolist()  # A new order, so stale pages cannot pass.
    elapsed = engine.seconds(engine.load, tokens, to_ids)
    for before, after in zip(saved, engine.pages, strict=True):
        assert torch.equal(before.view(torch.int64)[:, ids], after.view(torch.int64)[:, to_ids])
    return elapsed


def rate(times: list[float]) -> float:
    return SIZE / median(times[1:]) / 1e9  # The first pass faults the pool in.


def in_ram(source: list[torch.Tensor]) -> dict[str, float]:
    saves, loads = [], []
    with ExitStack() as cleanup:
        engine = Engine(cleanup, Server(cleanup, *SMALL_CHUNKS), [page.clone() for page in source])
        for _ in range(1 + ROUNDS):
            assert engine.scheduler.reset_cache()  # So that no save waits for eviction.
            for page, original in zip(engine.pages, source, strict=True):
                page.copy_(original)
            tokens, ids = engine.new_tokens(), random.permutation(BLOCKS).tolist()
            saves.append(engine.seconds(engine.save, tokens, ids))
            loads.append(checked_load(engine, tokens, source, ids))
    return {"save_gb_s": rate(saves), "load_ram_gb_s": rate(loads)}


def on_disk(source: list[torch.Tensor], scratch: str) -> dict[str, float]:
    loads = []
    with ExitStack() as cleanup:
        # The C++ adapter beats the Python one, and 8 readers beat its default of 256.
        tier = {"type": "fs_native", "use_odirect": True, "num_read_workers": 8}
        tier["base_path"] = cleanup.enter_context(TemporaryDirectory(dir=scratch))
        # With skip_l1, RAM drops each chunk once it is on disk.
        options = ("--l2-adapter", json.dumps(tier), "--l2-store-policy", "skip_l1", *SMALL_CHUNKS)
        server = Server(cleanup, *options)
        engine = Engine(cleanup, server, [page.clone() for page in source])
        tokens, ids = engine.new_tokens(), random.permutation(BLOCKS).tolist()
        engine.seconds(engine.save, tokens, ids)
        for _ in range(1 + ROUNDS):
            wait_for(server.ram_is_empty, 0.05)
            loads.append(checked_load(engine, tokens, source, ids))
    return {"load_disk_gb_s": rate(loads)}


def lookups() -> dict[str, float]:
    blocks = 32_768 // BLOCK_TOKENS
    with ExitStack() as cleanup:
        # Default chunks. Larger ones answer sooner only because they match more coarsely.
        engine = Engine(cleanup, Server(cleanup), noise(2, blocks, 1, 8))
        engine.seconds(engine.save, tokens := engine.new_tokens(), list(range(blocks)))
        times = [engine.seconds(engine.lookup, tokens) for _ in range(1 + LOOKUPS)]
    return {"lookup_ms": median(times[1:]) * 1e3}


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_dir():
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Still stop the server.
    source = noise(LAYERS, BLOCKS, 8, 128)
    figures = in_ram(source) | on_disk(source, sys.argv[1]) | lookups()
    print(json.dumps({"version": version("lmcache"), **figures}))
