"""Forks a client for each line of input. Each saves and loads until killed, and checks every byte.

Forking spares sixteen imports of torch. A client logs a letter for each hit, and W for a failure.
"""

import logging
import os
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import radixkv
from tests.helpers import BLOCK, Engine, prompt


def work(address, seed, log):
    random = np.random.default_rng(seed)
    engine = Engine(radixkv.connect(address), pages=16, block_bytes=(BLOCK, 3000)[seed % 2])
    while True:
        tokens = prompt(random.integers(2), 2) + prompt(random.integers(6), random.integers(14))
        if random.random() < 0.4:
            engine.save(tokens)
        else:
            log.write("".join(tier[0] for tier in engine.load(tokens)))
        print(".", end="", file=log, flush=True)
        time.sleep(0.005)


if __name__ == "__main__":
    logging.disable()
    for seed, line in enumerate(sys.stdin):
        if child := os.fork():
            print(child, flush=True)
            continue
        with Path(sys.argv[1], f"{os.getpid()}.log").open("w") as log:
            try:
                work(line.strip(), seed, log)
            except BaseException:
                log.write(f"W\n{traceback.format_exc()}")
        os._exit(1)
