"""The one place where text becomes token ids, and ids text."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from commonweight.errors import UsageError
from commonweight.protocol.limits import MAX_STOP_IDS


class Chat:
    """A model's tokenizer, chat template and stop ids."""

    def __init__(self, tokenizer: Any, generation_config: Any) -> None:
        self._tokenizer = tokenizer
        self._generation_config = generation_config
        declared = generation_config.eos_token_id
        stop = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        self.stop: list[int] = [token for token in dict.fromkeys(stop) if token is not None][:MAX_STOP_IDS]

    @classmethod
    def load(cls, model: str | Path) -> Self:
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig  # slow, and most commands never need it

        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
            try:
                generation_config = GenerationConfig.from_pretrained(model)
            except OSError:
                model_config = AutoConfig.from_pretrained(model, trust_remote_code=False)
                generation_config = GenerationConfig.from_model_config(model_config)
        except Exception as error:  # transformers, tokenizers and the hub each have their own
            cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise UsageError(
                f"Can't load the model {model} ({cause}); "
                "set `model` to a Hugging Face id that this machine can download, or to a folder with a tokenizer."
            ) from None
        chat = cls(tokenizer, generation_config)
        if not chat.encode("a 1"):
            raise UsageError(f"The model {model} has no tokenizer files; save its tokenizer beside its weights.")
        return chat

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
        # Sampling settings stay behind: the model is trained without them.
        tokens = {name: getattr(self._generation_config, name) for name in ("bos_token_id", "pad_token_id")}
        type(self._generation_config)(eos_token_id=self.stop or None, **tokens).save_pretrained(folder)

    def render(self, messages: list[dict[str, str]]) -> str:
        """The prompt up to where the model's answer begins."""
        if not self._tokenizer.chat_template:
            start = self._tokenizer.bos_token if self._adds_bos() else ""
            return start + "".join(f"{m['role'].title()}: {m['content']}\n" for m in messages) + "Assistant:"
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template may raise anything
            raise UsageError(f"The model's chat template refuses these messages ({error}).") from None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        # A model's vocabulary is often padded beyond its tokenizer's, and some tokenizers choke on those ids.
        with suppress(IndexError, OverflowError, TypeError):
            return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))
        size = len(self._tokenizer)
        return str(self._tokenizer.decode([t for t in tokens if t < size], clean_up_tokenization_spaces=False))

    def _adds_bos(self) -> bool:
        return bool(self._tokenizer.encode("a")[:1] == [self._tokenizer.bos_token_id])
