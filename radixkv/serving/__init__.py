"""The OpenAI-compatible HTTP API, over the decoder."""
