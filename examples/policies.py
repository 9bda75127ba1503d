"""What async_grpo.py trains: each policy comes with its problems and their reward."""

import random
import re
from abc import ABC, abstractmethod
from itertools import pairwise
from pathlib import Path

import torch
from prompts import read_prompts
from torch import nn


class Policy(nn.Module, ABC):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The log-probability of each token but the first. Padding goes on the right."""
        return -nn.functional.cross_entropy(
            self.logits(ids[:, :-1]).mT, ids[:, 1:], reduction="none"
        )

    @abstractmethod
    def logits(self, ids: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def encode(self, question: str) -> torch.Tensor: ...

    @abstractmethod
    def decode(self, ids: torch.Tensor) -> str: ...

    @abstractmethod
    def sample(self, prompt: torch.Tensor, count: int, new_tokens: int) -> list[torch.Tensor]:
        """Sample `count` completions, and return them without the prompt."""

    @staticmethod
    @abstractmethod
    def reward(completion: str, answer: str) -> float:
        """Score a completion, from 0 to 1."""


class Counter(Policy):
    """Learns to count on from the last digit of a prompt: after 528 comes 9012."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(10, 10), freeze=False)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids)

    def encode(self, question: str) -> torch.Tensor:
        return torch.tensor([int(digit) for digit in question])

    def decode(self, ids: torch.Tensor) -> str:
        return "".join(map(str, ids.tolist()))

    def sample(self, prompt: torch.Tensor, count: int, new_tokens: int) -> list[torch.Tensor]:
        digits = [prompt[-1].expand(count)]
        for _ in range(new_tokens):
            digits.append(self.table(digits[-1]).softmax(dim=1).multinomial(1)[:, 0])
        return list(torch.stack(digits[1:], dim=1))

    @staticmethod
    def reward(completion: str, answer: str) -> float:
        """The share of digits that are one more than the digit before."""
        pairs = pairwise(map(int, answer + completion))
        return sum(after == (before + 1) % 10 for before, after in pairs) / len(completion)


def counting_problems(rng: random.Random) -> list[tuple[str, str]]:
    questions = [str(rng.randrange(10 ** rng.randint(1, 8))) for _ in range(1000)]
    return [(question, question[-1]) for question in questions]


class LanguageModel(Policy):
    """A causal model from Hugging Face, on word problems whose answers end in a number."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits

    def encode(self, question: str) -> torch.Tensor:
        if not self.tokenizer.chat_template:
            return torch.tensor(self.tokenizer.encode(question))
        chat = [{"role": "user", "content": question}]
        text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return torch.tensor(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: torch.Tensor) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def sample(self, prompt: torch.Tensor, count: int, new_tokens: int) -> list[torch.Tensor]:
        end, prompts = self.tokenizer.eos_token_id, prompt.expand(count, -1)
        # The loss assumes samples from the model's own distribution, so nothing may reshape it.
        plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        rows = self.model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=new_tokens,
            eos_token_id=end,
            pad_token_id=end,
            do_sample=True,
            **plain,
        )
        return [row[: (row != end).sum() + 1] for row in rows[:, len(prompt) :]]

    @staticmethod
    def reward(completion: str, answer: str) -> float:
        """1 for the right last number; otherwise up to 0.5, for numbers of the worked answer."""
        found, wanted = _numbers_in(completion), _numbers_in(answer)
        if not found or not wanted:
            return 0.0
        return 1.0 if found[-1] == wanted[-1] else len({*found} & {*wanted}) / len({*wanted}) / 2


def word_problems(path: Path) -> list[tuple[str, str]]:
    return list(zip(read_prompts(path, "question"), read_prompts(path, "answer"), strict=True))


def _numbers_in(text: str) -> list[float]:
    return [float(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", text)]
