import subprocess
import sys

import pytest
import transformers
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from radixkv import ModelError
from radixkv.engine_adapter.vllm import RadixKVConnector
from tests.engines.vllm.engine import connector
from tests.engines.vllm.models import save_model, save_vision_model


def check(model, **settings):
    config = EngineArgs(str(model), skip_tokenizer_init=True, **settings).create_engine_config()
    RadixKVConnector.get_required_kvcache_layout(config)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "weight_transfer_config"),
        ({"runner": "pooling", "pooler_config": {"pooling_type": "MEAN"}}, "pooling"),
    ],
)
def test_settings_that_cannot_be_exact(model, settings, reason):
    check(model)
    with pytest.raises(ModelError, match=reason):
        check(model, **settings)


def test_a_drafter_with_its_own_kv(model):
    drafts = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 2}
    with pytest.raises(ModelError, match="speculative decoding by draft_model"):
        check(model, speculative_config=drafts)


def test_media_that_vllm_would_number_instead_of_hashing(tmp_path):
    model = save_vision_model(tmp_path)
    check(model, enable_prefix_caching=False)
    with pytest.raises(ModelError, match="does not hash media"):
        check(model, enable_prefix_caching=False, mm_processor_cache_gb=0)


def test_recurrent_state(run_engine, tmp_path):
    config = transformers.Mamba2Config(
        vocab_size=64, hidden_size=64, num_hidden_layers=1, num_heads=4, head_dim=32, n_groups=1
    )
    transformers.Mamba2ForCausalLM(config).save_pretrained(tmp_path / "model")
    with pytest.raises(ModelError, match=r"\(Mamba2ForCausalLM\) exactly: it has recurrent state"):
        run_engine(tmp_path / "model")


def test_weights_that_are_not_those_in_the_files(run_engine, model):
    with pytest.raises(ModelError, match="load_format 'dummy'"):
        run_engine(model, load_format="dummy")


def test_weights_that_are_replaced_while_vllm_starts(run_engine, tmp_path, monkeypatch):
    model, load = save_model(tmp_path / "model"), DefaultModelLoader.load_weights

    def load_and_replace(*arguments):
        load(*arguments)
        other = save_model(tmp_path / "other", seed=1)
        (other / "model.safetensors").replace(model / "model.safetensors")

    monkeypatch.setattr(DefaultModelLoader, "load_weights", load_and_replace)
    with pytest.raises(ModelError, match="safetensors changed after vLLM started"):
        run_engine(model)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({}, "needs the sidecar's address"),
        ({"store": "unix:kv.sock", "host_size": "1GiB"}, r"not \['host_size'\]"),
    ],
)
def test_bad_settings(run_engine, model, socket_path, extra, message):
    config = connector(socket_path, kv_connector_extra_config=extra)
    with pytest.raises(ValueError, match=message):
        run_engine(model, kv_transfer_config=config)


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_it_warns_unless_failed_loads_are_recomputed(
    run_engine, model, socket_path, caplog, policy
):
    run_engine(model, kv_transfer_config=connector(socket_path, kv_load_failure_policy=policy))
    assert caplog.text.count("Set it to 'recompute'") == (policy == "fail")


def test_importing_radixkv_does_not_import_vllm():
    code = (
        "import sys, radixkv.cli; radixkv.connect, radixkv.Decoder; sys.exit('vllm' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
