"""Token ids as a person reads them."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

from tokenizers import Tokenizer

from commonweight.coordinator.folder import RunFolder
from commonweight.environments.chat import Chat

_MOST_TOKENS_IN_A_CHARACTER = 4

Decode = Callable[[Sequence[int]], str]


def decoder(run: Path) -> Decode:
    """By the run's tokenizer, which is loaded when it is first needed."""
    folder = RunFolder(run).tokenizer
    return _load(folder, folder.stat().st_mtime_ns) if folder.is_dir() else _as_ids


def pieces(tokens: Sequence[int], decode: Decode) -> Iterator[tuple[str, slice]]:
    """Each token's text. Tokens that spell one character between them make one piece."""
    before = start = 0
    for end in range(1, len(tokens) + 1):
        # Many tokenizers drop the space before a text's first word, so a piece is decoded after the one before it.
        known, text = decode(tokens[before:start]), decode(tokens[before:end])
        if not text.endswith("\ufffd") or end - start >= _MOST_TOKENS_IN_A_CHARACTER or end == len(tokens):
            yield text[len(known) :] or _as_ids(tokens[start:end]), slice(start, end)
            before, start = start, end


@lru_cache(maxsize=1)
def _load(folder: Path, _modified: int) -> Decode:
    if (file := folder / "tokenizer.json").is_file():  # which spares importing transformers, and torch with it
        return partial(Tokenizer.from_file(str(file)).decode, skip_special_tokens=False)
    return Chat.load(folder).decode


def _as_ids(tokens: Sequence[int]) -> str:
    return "".join(f"<{token}>" for token in tokens)
