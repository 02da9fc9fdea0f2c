"""Token ids as a person reads them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from commonweight.environments.chat import Chat

_MOST_TOKENS_IN_A_CHARACTER = 4

Decode = Callable[[Sequence[int]], str]


class Vocabulary:
    """Loads the run's tokenizer when it is first needed. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._decode: Decode | None = None

    def decode(self, tokens: Sequence[int]) -> str:
        with self._lock:
            self._decode = self._decode or _load(self._folder)
        return self._decode(tokens)

    def pieces(self, tokens: Sequence[int]) -> Iterator[tuple[str, slice]]:
        """Each token's text. Tokens that spell one character between them make one piece."""
        before = start = 0
        for end in range(1, len(tokens) + 1):
            # Many tokenizers drop the space before a text's first word, so a piece is decoded after the one before it.
            known, text = self.decode(tokens[before:start]), self.decode(tokens[before:end])
            if not text.endswith("\ufffd") or end - start >= _MOST_TOKENS_IN_A_CHARACTER or end == len(tokens):
                yield text[len(known) :] or _as_ids(tokens[start:end]), slice(start, end)
                before, start = start, end


def _load(folder: Path) -> Decode:
    if (file := folder / "tokenizer.json").is_file():  # which spares transformers' five seconds and its memory
        return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)
    return Chat.load(folder).decode if folder.is_dir() else _as_ids


def _as_ids(tokens: Sequence[int]) -> str:
    return "".join(f"<{token}>" for token in tokens)
