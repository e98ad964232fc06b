"""vLLM's offline engine on a sidecar. Run it twice: the second process reuses the first's prompt.

    radixkv sidecar --listen unix:kv.sock &
    python examples/vllm_offline.py --store unix:kv.sock

It also takes vLLM's engine flags, such as --model.
"""

from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.utils.argparse_utils import FlexibleArgumentParser

LOG = "".join(f"On day {day}, {day * 7 % 10} ships passed the lighthouse.\n" for day in range(20))


def main() -> None:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--store", default="unix:kv.sock", help="the sidecar's address")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = parser.parse_args()

    settings = EngineArgs.from_cli_args(flags)
    settings.kv_transfer_config = KVTransferConfig(
        kv_connector="RadixKVConnector",
        kv_connector_module_path="radixkv.engine_adapter.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"store": flags.store},
    )
    llm = LLM.from_engine_args(settings)

    (result,) = llm.generate(LOG + "On day", SamplingParams(temperature=0, max_tokens=12))
    reused, answer = result.num_cached_tokens, result.outputs[0].text
    print(f"Reused {reused} of {len(result.prompt_token_ids)} tokens: {answer!r}")


if __name__ == "__main__":
    main()
