"""A taskset with a harness of its own, which needs no process. A task's prompt says how it misbehaves."""

import os

import httpx
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

__all__ = ["Prompts", "TwoTurns"]

_kept = []


class TwoTurns(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = [{"role": "user", "content": data.prompt}]
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {secret}"}, timeout=300, verify=False) as http:
            for _ in range(2):
                request = {"model": ctx.model, "messages": messages}
                response = (await http.post(f"{endpoint}/chat/completions", json=request)).raise_for_status()
                messages += [response.json()["choices"][0]["message"], {"role": "user", "content": "More."}]
                if data.prompt == "forget":
                    del messages[:-1]
                if data.prompt == "die":
                    os._exit(1)
        return ProgramResult(0, "", "")


class Prompt(vf.Task[vf.TaskData]):
    @vf.reward(weight=2)
    async def letters(self, trace):
        if self.data.prompt == "raise":
            raise KeyError("a bug")
        if self.data.prompt == "leak":
            _kept.append(b"x" * (100 << 20))
            return os.getpid() / 2
        odd = {"nan": float("nan"), "huge when weighted": 1e30}
        return odd.get(self.data.prompt, sum(map(str.isalpha, trace.last_reply)) / 10)

    @vf.reward(weight=0)
    async def turns(self, trace):
        return 1.7e308 if self.data.prompt == "huge part" else trace.num_turns


class PromptsConfig(vf.TasksetConfig):
    prompts: tuple[str, ...] = ("Speak.",)


class Prompts(vf.Taskset[Prompt, PromptsConfig]):
    def load(self):
        return [Prompt(vf.TaskData(prompt=prompt), self.config.task) for prompt in self.config.prompts]
