"""The connector's logger."""

from vllm.logger import init_logger

logger = init_logger("vllm.radixkv")  # vLLM shows only the loggers below its own.
