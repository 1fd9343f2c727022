"""A streamer for `generate` that prints the text and times the tokens."""

import time
from typing import Any

from torch import Tensor


class Printer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []
        """The tokens before the held ones. They decide whether the next starts with a space."""
        self._held: list[int] = []
        self._start = self._first = self._last = time.perf_counter()
        self.count = 0

    def put(self, tokens: Tensor) -> None:
        """Takes the prompt, and then the new tokens."""
        ids = tokens.flatten().tolist()
        if not self._shown:
            self._shown = ids
            return
        self._last = time.perf_counter()
        if not self.count:
            self._first = self._last
        self.count += len(ids)
        self._held += ids
        # A character can span several tokens, and is held back until it is whole.
        if (text := self._held_text()) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            print(text, end="", flush=True)
            self._shown, self._held = self._held, []

    def end(self) -> None:
        print(self._held_text(), flush=True)

    def _held_text(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        text: str = self._tokenizer.decode(self._shown + self._held, **options)
        return text[len(self._tokenizer.decode(self._shown, **options)) :]

    @property
    def rate(self) -> float | None:
        """Tokens a second after the first, whose time is the prompt's."""
        return (self.count - 1) / (self._last - self._first) if self._last > self._first else None

    def summary(self) -> str:
        wait = f"{self._first - self._start:.2f} s"
        if self.rate is None:
            return f"1 token, after {wait}"
        return f"{self.count} tokens, the first after {wait}, then {self.rate:.1f} tokens/s"
