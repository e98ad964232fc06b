"""The soak's verdict can fail."""

import numpy as np
import pytest

from tests.soak.verdict import Sample, complaints

TIME = np.linspace(0, 1, 241)
WARM_UP = np.minimum(TIME * 5, 1)
SAWTOOTH = TIME * 7 % 1
HEALTHY = Sample(
    minutes=20 * TIME,
    times_capacity=30 * TIME,
    prompt_tokens=0 * TIME,
    memory_mib=200 + 100 * WARM_UP + 4 * SAWTOOTH,
    descriptors=30 + np.random.default_rng(0).integers(20, size=len(TIME)),
    threads=10 + 30 * WARM_UP,
    disk_mib=32 + 4 * SAWTOOTH,
)


def judge(**added):
    columns = (column + added.get(name, 0) for name, column in HEALTHY._asdict().items())
    return [each.split(" from ")[0] for each in complaints(list(map(Sample, *columns)))]


def test_warming_up_and_swinging_are_flat():
    assert judge() == []


@pytest.mark.parametrize("measure", ["memory_mib", "descriptors", "threads", "disk_mib"])
def test_a_leak_of_one_a_minute_fails(measure):
    assert judge(**{measure: 20 * TIME}) == [f"{measure} grew"]


def test_history_excuses_only_what_it_can_hold():
    assert judge(memory_mib=30 * TIME, prompt_tokens=1e7 * TIME) == []
    assert judge(memory_mib=30 * TIME, prompt_tokens=1e6 * TIME) == ["memory_mib grew"]
    assert judge(memory_mib=60 * TIME, prompt_tokens=1e9 * TIME) == ["memory_mib grew"]


def test_a_full_history_excuses_nothing():
    found = judge(memory_mib=30 * TIME, prompt_tokens=4.6e6 + 1e7 * TIME)
    assert found == ["memory_mib grew"]


def test_work_before_the_run_does_not_count():
    assert judge(times_capacity=50 - 21 * TIME) == judge(times_capacity=-21 * TIME) != []


def test_too_little_work_fails():
    assert judge(times_capacity=-21 * TIME) == ["only 9.0 times the capacity was written, not 10"]
