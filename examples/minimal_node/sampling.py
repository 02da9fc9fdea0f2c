"""The sampling rule, on plain transformers, a turn at a time."""

import json

import numpy as np
import safetensors.torch
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING


def load_model(config_json, shards):
    settings = json.loads(config_json)
    # Only code built into transformers runs: these keys could name a repository or a kernel to load.
    risky = ("auto_map", "implementation", "quantization", "kernel")
    settings = {key: value for key, value in settings.items() if not any(word in key for word in risky)}
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    tensors = {name: tensor for shard in shards for name, tensor in safetensors.torch.load(shard).items()}
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return architecture.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def noise(seed, position, count):
    counter_and_nonce = bytes(4) + position.to_bytes(12, "little")
    stream = Cipher(algorithms.ChaCha20(seed, counter_and_nonce), mode=None).encryptor().update(bytes(4 * count))
    uniforms = (np.frombuffer(stream, "<u4") + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log(uniforms))).float()


def choose(logits, temperature, seed, position):
    z = torch.nn.functional.pad(logits / temperature, (0, -len(logits) % 256), value=-torch.inf).view(-1, 256)
    g = noise(seed, position, 256 + len(z))
    bucket = int((z.logsumexp(dim=1) + g[256:]).argmax())
    return 256 * bucket + int((z[bucket] + g[:256]).argmax())


@torch.inference_mode()
def generate(model, prompt, turn, temperature):
    """Returns one of a result's turns."""
    tokens, fingerprint, cache = [], [], None
    for position in range(turn["max_tokens"]):
        output = model(torch.tensor([tokens[-1:] or prompt]), cache=cache, use_cache=True, logits_to_keep=1)
        logits, cache = output.logits[0, -1], output.cache
        tokens.append(choose(logits, temperature, turn["seed"], turn.get("start", 0) + position))
        fingerprint.append(min(round(-2048 * float(logits.log_softmax(dim=0)[tokens[-1]])), 65535))
        if tokens[-1] in turn["stop"]:
            break
    return {"tokens": np.array(tokens, "<u4").tobytes(), "fingerprint": np.array(fingerprint, "<u2").tobytes()}
