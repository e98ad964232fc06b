import os
import shutil

import pytest

from radixkv.engine_adapter import fingerprint
from tests.engine_adapter.models import assert_matches, prompt, save_model


@pytest.fixture
def reused(open_store, open_decoder):
    store = open_store()

    def reused(model, **settings):
        with open_decoder(store, model, **settings) as decoder:
            return decoder.generate([prompt(1, 21)], max_tokens=1)[0].cached.tokens

    return reused


@pytest.fixture
def hashings(monkeypatch):
    calls, real = [], fingerprint.hash_weights
    monkeypatch.setattr(fingerprint, "hash_weights", lambda model: calls.append(1) or real(model))
    return calls


def test_the_weights_decide_and_not_the_folder(reused, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_NS", 0)
    folder = save_model(tmp_path / "model")
    assert reused(folder) == 0
    copy = shutil.copytree(folder, tmp_path / "copy")

    weights = folder / "model.safetensors"
    stat = weights.stat()
    weights.write_bytes((save_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (weights.stat().st_size, weights.stat().st_ino) == (stat.st_size, stat.st_ino)
    assert reused(folder) == 0
    assert reused(copy) == 20


def test_overwriting_the_file_does_not_reach_a_running_decoder(open_decoder, plain_llama, tmp_path):
    weights = save_model(tmp_path / "model") / "model.safetensors"
    decoder = open_decoder(model=weights.parent)
    weights.write_bytes((save_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    assert_matches(plain_llama, prompt(1, 9), *decoder.generate([prompt(1, 9)], logprobs=9))


def test_the_config_and_dtype_count_too(reused, llama, tmp_path):
    assert reused(llama) == 0
    rope = {"rope_type": "linear", "factor": 2.0}
    assert reused(save_model(tmp_path / "scaled", rope_parameters=rope)) == 0
    assert reused(llama, dtype="bfloat16") == reused(llama, dtype="float16") == 0
    assert reused(llama) == 20


def test_settled_files_are_hashed_once(reused, llama, hashings, monkeypatch, tmp_path):
    monkeypatch.setattr(fingerprint, "SETTLE_NS", 0)
    assert [reused(llama), reused(llama), len(hashings)] == [0, 20, 1]
    (memo,) = (tmp_path / "fingerprints").iterdir()
    memo.write_bytes(memo.read_bytes()[:40])
    assert [reused(llama), len(hashings)] == [20, 2]


def test_files_that_may_still_be_changing_are_not_remembered(reused, llama, hashings, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_NS", 10**15)
    assert [reused(llama), reused(llama), len(hashings)] == [0, 20, 2]


@pytest.mark.download
@pytest.mark.long
def test_a_hub_name_is_remembered_too(reused, hashings, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLE_NS", -(10**15))
    hits = [reused("openai-community/gpt2", device_size="32MiB") for _ in range(2)]
    assert (hits, len(hashings)) == ([0, 20], 1)


def test_files_are_hashed_by_name_and_content_and_only_once(tmp_path, monkeypatch):
    def hash_of(folder):
        return fingerprint.hash_files(folder, list(folder.iterdir()))

    monkeypatch.setattr(fingerprint, "SETTLE_NS", 0)
    folder = save_model(tmp_path / "model")
    original, copy = hash_of(folder), shutil.copytree(folder, tmp_path / "copy")
    assert hash_of(copy) == original
    (copy / "config.json").rename(copy / "config.old")
    assert hash_of(copy) != original
    with monkeypatch.context() as patch:
        patch.delattr(fingerprint, "file_digest")
        assert hash_of(folder) == original
    assert hash_of(save_model(folder, seed=1)) != original
