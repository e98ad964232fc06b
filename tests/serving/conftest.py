import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from radixkv.serving.server import Server
from radixkv.serving.settings import ServeSettings
from tests.engine_adapter.models import save_model

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}"
    "{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    """A random Llama whose tokens are single bytes, so that it keeps splitting characters."""
    folder = tmp_path_factory.mktemp("bytes")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return save_model(folder, vocab_size=256, max_position_embeddings=16_384)


@pytest.fixture
def serve(byte_model, cleanup):
    """Starts a server on threads of this process. Its `client` is OpenAI's."""

    def serve(**settings):
        defaults = {"port": 0, "model_name": "tiny", "device": "cpu", "device_size": "16MiB"}
        defaults |= {} if "store" in settings else {"host_size": "16MiB"}
        parsed = ServeSettings.parse(**defaults | settings)
        server = cleanup.enter_context(Server(str(byte_model), parsed))
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        server.client = cleanup.enter_context(client)
        return server

    return serve


@pytest.fixture
def server(serve):
    return serve()
