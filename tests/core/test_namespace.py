import dataclasses
from hashlib import sha256

import numpy as np
import pytest
import torch

from radixkv.core.arguments import index_array
from radixkv.core.namespace import Identity, block_digest, digest

IDENTITY = Identity("llama@0e9e39f", "nhd", "torch.bfloat16[2, 4]", block_bytes=16, block_tokens=4)
TOKENS = [1, 2, 70_000, 2**31 - 1]


@pytest.mark.parametrize(
    "tokens",
    [
        TOKENS,
        tuple(TOKENS),
        [np.int64(token) for token in TOKENS],
        np.array(TOKENS, ">i4"),
        np.repeat(np.array(TOKENS, np.uint64), 2)[::2],
        torch.tensor(TOKENS),
        torch.tensor(TOKENS, dtype=torch.int32),
    ],
)
def test_digests_are_fixed_for_every_form_of_tokens(tokens):
    (namespace,) = IDENTITY.namespaces("tenant", None)
    key = index_array(tokens, "tokens").tobytes()
    assert key.hex() == "010000000200000070110100ffffff7f"
    assert (
        namespace.digest.hex() == "10376c0c905e4d8a79c3a9497c4cb75e8bd7e8fad2de78041236aa44b47173fe"
    )
    assert block_digest(namespace.digest, key) == sha256(namespace.digest + key).digest()


def test_every_field_changes_the_namespace():
    changes = {"model": "x", "layout": "x", "pages": "x", "block_tokens": 8, "ranks": 2}
    spaces = [
        *(
            space
            for name, value in changes.items()
            for space in dataclasses.replace(IDENTITY, **{name: value}).namespaces(None, None)
        ),
        *IDENTITY.namespaces(None, None),
        *IDENTITY.namespaces("", None),
        *IDENTITY.namespaces("x", None),
        *IDENTITY.namespaces("\ud800", None),
        *IDENTITY.namespaces(None, "x"),
        *IDENTITY.namespaces(None, None, hash_bytes=16),
    ]
    assert len({space.digest for space in spaces}) == len(spaces)


def test_a_field_cannot_spill_into_its_neighbour():
    assert digest("ab", "c") != digest("a", "bc")
