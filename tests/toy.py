"""A whole run's inputs at toy size: a random model with a 12-word tokenizer, whose budget is its prompt's last word."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import tiny_model

WORDS = ["<unk>", "<eos>", "</think>", "2", "8", "red", "green", "blue", "hm", "so", "well", "yes"]
TEMPLATE = "{{ messages[-1]['content'] }}"

CONFIG = """
model = "model"
steps = 3

[[environment]]
kind = "math"
data = "train.jsonl"
eval_data = "test.jsonl"
reward = "rewards.py:score"

[budget]
tokens = [2, 8]
weight = 1.0
instruction = "{budget}"

[sampling]
group_size = 16
max_tokens = 12

[train]
groups_per_step = 4
learning_rate = 3e-3
max_lag = 1
device = "cpu"

[verification]
precision = "float32"
device = "cpu"
"""
REWARDS = """
def score(completion, row):
    return float("</think>" in completion)
"""


def toy_tokenizer(eos="<eos>"):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token=eos, chat_template=TEMPLATE)


def byte_tokenizer(template):
    """A token for each byte, then <eos>. Most sequences of its ids are not UTF-8, and don't survive being decoded."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<eos>", chat_template=template)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_toy_inputs(folder, eos="<eos>", **sizes):
    """Returns the config's path."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.02} | sizes
    model = tiny_model("llama", vocab_size=len(WORDS), tied=False, **sizes)
    model.save_pretrained(folder / "model")
    toy_tokenizer(eos).save_pretrained(folder / "model")
    write_rows(folder / "train.jsonl", [{"question": word} for word in WORDS[5:]])
    write_rows(folder / "test.jsonl", [{"question": word} for word in WORDS[5:] * 4])
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"
