"""Keeps the targets working between runs of the fuzzer, and what it has found fixed."""

from importlib import import_module

import pytest
from msgspec.structs import replace

from tests.fuzz import disk_records
from tests.fuzz.targets import BYTE_TARGETS, join, split


@pytest.mark.parametrize("name", BYTE_TARGETS)
def test_a_target_accepts_its_seeds_and_withstands_their_halves(name):
    target = import_module(f"tests.fuzz.{name}")
    seeds = list(target.seeds())
    assert [target.check(seed) for seed in seeds] == [True] * len(seeds)
    assert not all([target.check(seed[: len(seed) // 2]) for seed in seeds])  # noqa: C419


@pytest.mark.parametrize(("block_bytes", "is_kept"), [(64, True), (2**41, False), (2**63, False)])
def test_a_compressed_record_cannot_claim_a_block_of_any_size(block_bytes, is_kept):
    key, value = split(list(disk_records.seeds())[3])
    record = disk_records.RECORDS.decode(key, value)
    record.namespace = replace(record.namespace, block_bytes=block_bytes)
    record.stored_bytes = 32
    assert disk_records.check(join([key, disk_records.RECORDS.encode(key, record)])) == is_kept
