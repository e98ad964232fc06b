"""The transfer workload through a sidecar process.

LMCache's server is measured too if it is installed: here, or where LMCACHE_PYTHON points.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import torch
from pyarrow import flight

import radixkv
from bench.measure import heading, report, scratch_folder, seconds
from bench.sidecar_process import sidecar
from bench.transfer import ROUNDS, SIZE, Workload, disk_rates, rate

LONG = np.random.default_rng(0).integers(0, 128_000, 32_768).astype(np.int32)
LOOKUP_ROOM = 1 << 20
BARE_BATCH_BYTES = (1 << 20, 4 << 20, 16 << 20)

spawn = multiprocessing.get_context("spawn")


def lmcache() -> dict[str, float]:
    python = os.environ.get("LMCACHE_PYTHON", sys.executable)
    if subprocess.call([python, "-m", "pip", "-q", "show", "lmcache"], stderr=subprocess.DEVNULL):
        print("  LMCache is not installed. Set LMCACHE_PYTHON to compare with it.")
        return {}
    with scratch_folder() as folder:
        command = [python, "-m", "bench.lmcache_server", Path(folder).absolute()]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    return json.loads(run.stdout.splitlines()[-1])


def against(theirs: dict[str, float], figure: str, ours: float, unit: str, **target: float) -> None:
    if theirs:
        report("", ours, unit, (f"LMCache {theirs['version']}", theirs[figure]), **target)


def start_up() -> None:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        with sidecar("--host-size", SIZE):
            times.append(time.perf_counter() - began)
    report("start to ready", median(times), "s", ("limit", 2), at_most=1)


def in_ram(workload: Workload, theirs: dict[str, float]) -> None:
    with (
        sidecar("--host-size", SIZE) as (address,),
        radixkv.connect(address) as near,
        radixkv.open(SIZE) as embedded,
    ):
        saves, loads = {near: [], embedded: []}, {near: [], embedded: []}
        for _ in range(1 + ROUNDS):
            for store in saves:
                saves[store].append(workload.save(store, tokens := workload.new_tokens()))
                loads[store].append(workload.load(store, tokens, "host"))
    for name, times, figure, factor in (
        ("load from RAM", loads, "load_ram_gb_s", 2),
        ("save", saves, "save_gb_s", 1.8),
    ):
        ours = rate(times[near][1:])
        report(name, ours, "GB/s", ("embedded", rate(times[embedded][1:])), at_least=0.9)
        against(theirs, figure, ours, "GB/s", at_least=factor)


def look_up(address: str, for_s: float, pause_s: float) -> list[tuple[float, float]]:
    """As an engine's scheduler would, in a process of its own. Returns starts and durations."""
    with radixkv.connect(address) as store:
        cache = store.attach([torch.zeros(2048, 16, dtype=torch.uint8)], "tiny")
        cache.save(LONG, range(2048))
        samples, stop = [], time.monotonic() + for_s
        while (began := time.monotonic()) < stop:
            assert cache.lookup(LONG).tokens == len(LONG)
            samples.append((began, time.monotonic() - began))
            time.sleep(pause_s)
    return samples


def lookups(workload: Workload, theirs: dict[str, float]) -> None:
    with (
        scratch_folder() as folder,
        sidecar(
            "--host-size", SIZE, "--disk-path", folder, "--disk-size", 2 * SIZE + 8 * LOOKUP_ROOM
        ) as (address,),
        radixkv.connect(address) as store,
        ProcessPoolExecutor(1, spawn) as scheduler,
    ):
        idle = median(took for _, took in scheduler.submit(look_up, address, 2, 0).result()) * 1e3
        prefixes = [workload.new_tokens(), workload.new_tokens()]
        for tokens in prefixes:
            workload.save(store, tokens)
            store.flush()
        cache, ids = store.attach(workload.target, "llama-3-8b"), workload.from_ids
        looking = scheduler.submit(look_up, address, 10, 0.002)
        time.sleep(0.5)
        began = time.monotonic()
        while not looking.done():
            assert cache.load(prefixes[0], ids).by_tier["disk"] > 0.99 * len(prefixes[0])
            prefixes.reverse()
    busy = [took * 1e3 for at, took in looking.result() if at > began]
    report("lookup of 32k tokens", idle, "ms", ("p50 during disk loads", median(busy)))
    against(theirs, "lookup_ms", idle, "ms", at_most=1 / 3)
    report(
        "its p99 during disk loads", np.percentile(busy, 99), "ms", ("p50", median(busy)), at_most=5
    )


def on_disk(workload: Workload, theirs: dict[str, float]) -> None:
    with (
        scratch_folder() as folder,
        sidecar("--host-size", SIZE, "--disk-path", folder, "--disk-size", 2 * SIZE) as (address,),
        radixkv.connect(address) as store,
    ):
        ours, raw = disk_rates(workload, store, folder)
    report("load from disk, verified", ours, "GB/s", ("raw direct reads", raw), at_least=0.85)
    against(theirs, "load_disk_gb_s", ours, "GB/s", at_least=1.5)


class BareFlight(flight.FlightServerBase):
    """Streams 1 GiB from memory, in batches of the size that the ticket names."""

    def do_get(self, _context: object, ticket: flight.Ticket) -> flight.RecordBatchStream:
        step = int(ticket.ticket)
        batches = [self.data.slice(at, step) for at in range(0, SIZE, step)]
        return flight.RecordBatchStream(pa.Table.from_batches(batches))


def serve_bare_flight(pipe: Connection) -> None:
    with BareFlight("grpc://127.0.0.1:0") as server:
        server.data = pa.record_batch([np.ones(SIZE, np.uint8)], ["bytes"])
        pipe.send(server.port)
        pipe.recv()


def over_tcp(workload: Workload) -> None:
    pipe, far_end = spawn.Pipe()
    spawn.Process(target=serve_bare_flight, args=(far_end,), daemon=True).start()
    bare_client = flight.FlightClient(f"grpc://127.0.0.1:{pipe.recv()}")

    def bare_load(step: int) -> None:
        assert sum(len(c.data) for c in bare_client.do_get(flight.Ticket(str(step)))) == SIZE

    loads, bare = [], {step: [] for step in BARE_BATCH_BYTES}
    with (
        sidecar("--host-size", SIZE, "--listen", "127.0.0.1:0") as (_, address),
        radixkv.connect(address) as store,
    ):
        workload.save(store, tokens := workload.new_tokens())
        for _ in range(ROUNDS):
            for step, times in bare.items():
                times.append(seconds(lambda step=step: bare_load(step)))
            loads.append(workload.load(store, tokens, "host"))
    bare_client.close()
    pipe.send(None)
    baseline = ("bare Flight", max(map(rate, bare.values())))
    report("load over loopback TCP", rate(loads), "GB/s", baseline, at_least=0.75)


if __name__ == "__main__":
    heading(f"Sidecar (medians of {ROUNDS})")
    theirs = lmcache()
    start_up()
    workload = Workload()
    in_ram(workload, theirs)
    on_disk(workload, theirs)
    lookups(workload, theirs)
    over_tcp(workload)
