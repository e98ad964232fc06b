"""The examples that need no other engine. tests/engines runs the rest."""

import re

import pytest

from tests.helpers import run_example


def test_new_engine(tmp_path):
    assert run_example("new_engine.py", tmp_path) == [
        "Hit(tokens=0, by_tier={}); exact: True",
        "Hit(tokens=96, by_tier={'host': 96}); exact: True",
    ]
    assert run_example("new_engine.py", tmp_path) == [
        "Hit(tokens=112, by_tier={'disk': 112}); exact: True",
        "Hit(tokens=112, by_tier={'host': 96, 'disk': 16}); exact: True",
    ]


@pytest.mark.download
@pytest.mark.long
def test_transformers(tmp_path):
    cold, warm = (
        [line.split(": Hit") for line in run_example("transformers_generate.py", tmp_path)]
        for _ in range(2)
    )
    assert [answer for answer, _ in cold] == [answer for answer, _ in warm]
    tiers = [re.findall("host|disk", hit) for _, hit in (*cold, warm[0])]
    assert tiers == [[], ["host"], ["disk"]]
