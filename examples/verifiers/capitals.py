"""A taskset with a tool, for verifiers 0.4. Nothing in it knows of Commonweight."""

from typing import Literal

import verifiers.v1 as vf

__all__ = ["Capitals"]

SPLITS = {
    "train": {"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Egypt": "Cairo", "Cuba": "Havana"},
    "test": {"Ghana": "Accra", "Nepal": "Kathmandu"},
}


class Atlas(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "atlas"

    @vf.tool
    def capital(self, country: str) -> str:
        """Look up a country's capital."""
        return (SPLITS["train"] | SPLITS["test"]).get(country, "No such country.")


class Question(vf.TaskData):
    answer: str


class NameTheCapital(vf.Task[Question]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)


class CapitalsConfig(vf.TasksetConfig):
    split: Literal["train", "test"] = "train"


class Capitals(vf.Taskset[NameTheCapital, CapitalsConfig]):
    def load(self) -> list[NameTheCapital]:
        return [
            NameTheCapital(Question(prompt=f"What is the capital of {country}?", answer=city), self.config.task)
            for country, city in SPLITS[self.config.split].items()
        ]

    @classmethod
    def toolsets(cls, config: CapitalsConfig) -> list[vf.Toolset]:
        return [Atlas(vf.SharedToolsetConfig())]


if __name__ == "__main__":
    Atlas.run()
