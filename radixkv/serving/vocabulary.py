"""Turns prompts into tokens, and single tokens into their bytes."""

import re
from collections.abc import Sequence
from functools import cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from radixkv.core.arguments import has_lone_surrogate
from radixkv.serving.errors import ApiError
from radixkv.serving.schema import Message

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, context_tokens: int) -> None:
        self._tokenizer, self._context_tokens = tokenizer, context_tokens
        self.spell = cache(self._spell)
        if tokenizer is not None:
            self._max_characters = context_tokens * max(map(len, tokenizer.get_vocab()))
            self._lead = tokenizer.encode("a", add_special_tokens=False)[-1:]

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            raise ApiError(400, "this model has no chat template: use /v1/completions")
        try:
            text = self._tokenizer.apply_chat_template(
                [message.for_template() for message in messages],
                add_generation_prompt=True,
                tokenize=False,
            )
        except TemplateError as error:
            raise ApiError(400, f"the chat template says: {error}", param="messages") from None
        return self._encode(str(text), "messages", add_special_tokens=False)

    def prompt(self, given: str | list[int]) -> list[int]:
        if isinstance(given, str):
            return self._encode(given, "prompt", add_special_tokens=True)
        return self._fitting(given, "prompt")

    def _spell(self, token_id: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            return f"token_id:{token_id}".encode()
        # After another token, since some tokenizers drop the space that starts a text.
        lead, text = (
            str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            for ids in (self._lead, [*self._lead, token_id])
        )
        if "\N{REPLACEMENT CHARACTER}" in text:
            piece = str(tokenizer.convert_ids_to_tokens(token_id))
            if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        return text[len(lead) :].encode()

    def _encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        if self._tokenizer is None:
            raise ApiError(400, "this model has no tokenizer: send token ids", param=param)
        if len(text) > self._max_characters:  # It cannot fit, and would be slow to tokenize.
            raise self._too_long(f"{len(text)} characters", param)
        if has_lone_surrogate(text):
            raise ApiError(400, f"{param} has half of a surrogate pair", param=param)
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return self._fitting(list(tokens), param)

    def _fitting(self, tokens: list[int], param: str) -> list[int]:
        if len(tokens) > self._context_tokens:
            raise self._too_long(f"{len(tokens)} tokens", param)
        return tokens

    def _too_long(self, length: str, param: str) -> ApiError:
        message = (
            f"the prompt has {length}, past the usable context length of {self._context_tokens}"
        )
        return ApiError(400, message, param=param, code="context_length_exceeded")
