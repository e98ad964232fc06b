"""The demo's conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

ANSWER_TOKENS = 20
QUESTIONS = (
    (
        "What is this document about?",
        "Who is it written for?",
        "Name one thing that it says to do.",
        "Why does that matter?",
    ),
    (
        "Summarize the text in one sentence.",
        "Which topic comes first?",
        "Does it mention any numbers?",
        "Suggest a short title.",
    ),
    (
        "What is the most important point?",
        "Does it warn of any danger?",
        "Give one more detail.",
        "What should a reader remember?",
    ),
)
CHAT_TOKENS = 256
"""Room for a chat's questions, answers and template."""


@dataclass
class Chat:
    document: str
    questions: Sequence[str]
    answers: list[str] = field(default_factory=list)

    @property
    def next_question(self) -> str:
        return self.questions[len(self.answers)]

    def next_prompt(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        # The document goes in the first question, since some templates have no system role.
        texts = [f"{self.document}\n\n{self.questions[0]}"]
        for answer, question in zip(self.answers, self.questions[1:], strict=False):
            texts += [answer, question]
        if not tokenizer.chat_template:
            ends = ("\nAnswer:", "\n")
            return list(tokenizer.encode("".join(t + ends[i % 2] for i, t in enumerate(texts))))
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
        rendered = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return list(tokenizer.encode(str(rendered), add_special_tokens=False))
