"""transformers' `generate` and TRL's `GRPOTrainer`, with nothing of ours in their way."""

import tempfile
import threading
import time
from queue import Queue

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.speeds.work import GROUP_SIZE, LEARNING_RATE, QUESTIONS, Episode, Setup, Timing, reward, timed

CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


class Generate:
    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(setup.threads)
        dtype = torch.bfloat16 if setup.device.startswith("cuda") else torch.float32
        self._device = setup.device
        self._model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=dtype).to(setup.device)
        tokenizer = AutoTokenizer.from_pretrained(setup.model, padding_side="left")
        self._inputs = tokenizer.apply_chat_template(
            CHATS, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(setup.device)

    def generate(self, length: int) -> Timing:
        plain_sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        sizes = {"num_return_sequences": GROUP_SIZE, "max_new_tokens": length, "eos_token_id": None}
        seconds, ids = timed(self._device, lambda: self._model.generate(**self._inputs, **plain_sampling, **sizes))
        return Timing(seconds, ids[:, self._inputs["input_ids"].shape[1] :].numel())


class Trl(TrainerCallback):
    """Its training loop runs in a thread, and waits before each step to be asked for it.

    It has no reference model, no second pass for old log-probabilities and no activation checkpointing.
    """

    def __init__(self, setup: Setup, length: int, micro_batch: int) -> None:
        torch.set_num_threads(setup.threads)
        on_gpu, episodes = setup.device.startswith("cuda"), len(QUESTIONS) * GROUP_SIZE
        self._device = setup.device
        self._folder = tempfile.TemporaryDirectory()
        config = GRPOConfig(
            output_dir=self._folder.name,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not on_gpu,
            bf16=on_gpu,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=LEARNING_RATE,
            beta=0.0,
            num_generations=GROUP_SIZE,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=episodes // micro_batch,
            max_completion_length=length,
            max_steps=10**6,
            report_to="none",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        rows = Dataset.from_list([{"prompt": chat} for chat in CHATS])
        self._trainer = GRPOTrainer(setup.model, _rewards, config, rows, callbacks=[self])
        self._trainer.remove_callback(PrinterCallback)
        self._sample = self._trainer._generate_and_score_completions
        self._trainer._generate_and_score_completions = self._sample_and_note
        self._asked, self._done = Queue(), Queue()
        threading.Thread(target=self._train, daemon=True).start()

    def step(self) -> tuple[Timing, Timing, list[Episode]]:
        """The whole step; its forward, backward and optimizer alone; and what it trained on."""
        self._asked.put(True)
        if isinstance(seconds := self._done.get(), Exception):
            raise seconds
        tokens = sum(len(episode.tokens) for episode in self._episodes)
        return Timing(seconds, tokens), Timing(seconds - self._sampling_s, tokens), self._episodes

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._asked.get()
        self._started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        timed(self._device, lambda: None)
        self._done.put(time.perf_counter() - self._started)

    def _train(self) -> None:
        try:
            self._trainer.train()
        except Exception as error:
            self._done.put(error)

    def _sample_and_note(self, inputs: object) -> dict:
        self._sampling_s, batch = timed(self._device, lambda: self._sample(inputs))
        prompts, completions = (
            [ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]
            for part in ("prompt", "completion")
        )
        self._episodes = list(map(Episode, prompts, completions, batch["advantages"].tolist()))
        return batch


def _rewards(completions: list, **_: object) -> list[float]:
    return [reward(completion[0]["content"]) for completion in completions]
