"""A stand-in engine whose KV is derived from its prefix, so that any wrong byte shows."""

import multiprocessing
import subprocess
import sys
import time
from hashlib import sha256, shake_128
from pathlib import Path

import numpy as np
import torch

BLOCK_TOKENS = 4
BLOCK = 8192
"""The bytes in a block of the default pages."""
POISON = 0xEE
EXAMPLES = Path(__file__).parents[1] / "examples"


def prompt(seed, blocks):
    return np.random.default_rng(seed).integers(0, 50_000, blocks * BLOCK_TOKENS).tolist()


def keep_first_stages(monkeypatch, tuning, count):
    """New decoders make only so many of a device's faster steps."""
    real = tuning.stages
    monkeypatch.setattr(tuning, "stages", lambda self: real(self)[:count])


def wait_until(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def passes_in_a_fork(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def run_example(name, folder):
    """Return the lines that it prints."""
    command = [sys.executable, EXAMPLES / name]
    return subprocess.check_output(command, cwd=folder, text=True).splitlines()


def flip_a_stored_bit(folder, at):
    with (folder / "radixkv.slots").open("r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def blocks_by_tier(hit):
    return {tier: tokens // BLOCK_TOKENS for tier, tokens in hit.by_tier.items()}


class Engine:
    def __init__(self, store, model="model", pages=256, block_bytes=BLOCK, **attach):
        self.memory = np.full((2, pages, block_bytes // 2), POISON, np.uint8)
        self.cache = store.attach(
            list(torch.from_numpy(self.memory)), model, BLOCK_TOKENS, **attach
        )
        self._identity = repr((model, sorted(attach.items())))
        self._random = np.random.default_rng(0)

    def contents(self, tokens, labels):
        """The right bytes of each block, as [page, block, byte]."""
        chain = sha256((self._identity + repr(sorted(labels.items()))).encode())
        blocks = []
        for at in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            chain.update(repr(tokens[at - BLOCK_TOKENS : at]).encode())
            blocks.append(shake_128(chain.digest()).digest(self.memory[:, 0].size))
        shape = (len(blocks), 2, self.memory.shape[2])
        return np.frombuffer(b"".join(blocks), np.uint8).reshape(shape).transpose(1, 0, 2)

    def fill(self, tokens, start=0, **labels):
        ids = self._shuffled_ids(tokens, start)
        self.memory[:, ids] = self.contents(tokens, labels)[:, start:]
        return ids

    def save(self, tokens, start=0, **labels):
        """Return the blocks now stored. The pages are overwritten as soon as the call returns."""
        stored = self.cache.save(tokens, self.fill(tokens, start, **labels), start=start, **labels)
        self.memory[:] = POISON
        return stored // BLOCK_TOKENS

    def load(self, tokens, start=0, **labels):
        """Return blocks by tier, having checked their bytes and that no other page changed."""
        ids = self._shuffled_ids(tokens, start)
        hit = self.cache.load(tokens, ids, start=start, **labels)
        count = hit.tokens // BLOCK_TOKENS
        expected = self.contents(tokens, labels)[:, start : start + count]
        assert np.array_equal(self.memory[:, ids[:count]], expected), "wrong bytes"
        self.memory[:, ids[:count]] = POISON
        assert (self.memory == POISON).all(), "a page outside the hit was written"
        return blocks_by_tier(hit)

    def lookup(self, tokens, **labels):
        return blocks_by_tier(self.cache.lookup(tokens, **labels))

    def _shuffled_ids(self, tokens, start):
        count = len(tokens) // BLOCK_TOKENS - start
        return self._random.permutation(self.memory.shape[1])[:count]


class Compressible(Engine):
    """Every second byte has few values, as the exponents of floats do. So blocks differ in size."""

    def contents(self, tokens, labels):
        blocks = super().contents(tokens, labels).copy()
        blocks[..., 1::2] %= 2 + blocks[:1, :, :1] % 30
        return blocks
