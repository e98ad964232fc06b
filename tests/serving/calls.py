QUESTION = "Which of these lighthouses was lit first, and who kept it? " * 3


def chat(client, content=QUESTION, *, extra=None, **options):
    messages = content if isinstance(content, tuple) else [{"role": "user", "content": content}]
    options = {"model": "tiny", "max_tokens": 12, "temperature": 0} | options
    extra_body = {"ignore_eos": True} | (extra or {})
    return client.chat.completions.create(messages=messages, extra_body=extra_body, **options)


def complete(client, prompt, *, extra=None, **options):
    options = {"model": "tiny", "temperature": 0} | options
    extra_body = {"ignore_eos": True, "return_token_ids": True} | (extra or {})
    return client.completions.create(prompt=prompt, extra_body=extra_body, **options)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens
