import pytest

import radixkv
from tests.engine_adapter.models import reference, save_model

BLOCK_BYTES = 4 * 2 * 2 * 32 * 4
"""A block of four tokens of the tiny Llama."""


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def plain_llama(llama):
    return reference(llama)


@pytest.fixture
def open_decoder(llama, cleanup, decoder_device):
    def open_decoder(store=None, model=llama, blocks=256, **settings):
        defaults = {"device_size": blocks * BLOCK_BYTES, "block_tokens": 4, "step_tokens": 32}
        defaults |= {"dtype": "float32", "device": decoder_device}
        decoder = radixkv.Decoder.from_pretrained(model, store=store, **defaults | settings)
        return cleanup.enter_context(decoder)

    return open_decoder
