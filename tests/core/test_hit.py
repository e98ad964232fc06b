import pytest

from radixkv import Hit


def test_a_count_is_not_taken_for_tiers():
    with pytest.raises(ValueError, match=r"by_tier must be a dict .* not 96"):
        Hit(96)
