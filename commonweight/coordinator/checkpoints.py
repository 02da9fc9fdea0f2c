"""The run's checkpoints. One is whole or absent, and one that can't be used is set aside, never deleted."""

import asyncio
import logging
import re
import shutil
from itertools import count
from pathlib import Path

from commonweight.errors import DamageError, UsageError
from commonweight.runtime.files import move_durably
from commonweight.runtime.workers import Worker

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "checkpoints"
        self._unfinished = self._folder / "unfinished"

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    async def save(self, trainer: Worker, step: int, keep: int) -> None:
        if step in self.steps():
            return
        await self._clear_unfinished()
        self._unfinished.mkdir(parents=True)
        try:
            await trainer.call("save", self._unfinished)
            await asyncio.to_thread(move_durably, self._unfinished, self.path(step))
        finally:
            await self._clear_unfinished()
        for old in self.steps()[:-keep]:
            self.path(old).replace(self._unfinished)  # first, so that a crash can't leave half of it under its name
            await self._clear_unfinished()
        log.info("Saved the checkpoint of step %d", step)

    async def restore_latest(self, trainer: Worker) -> int | None:
        """The step of the latest sound checkpoint, or None if there never was one."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                await trainer.call("restore", self.path(step))
            except DamageError as error:
                if step == steps[0]:
                    raise DamageError(
                        f"{error} No earlier one is left; restore one from a backup, or move {self._folder} away to "
                        "train again from the first step."
                    ) from None
                log.warning("%s Trying the one before it.", error)
            else:
                self._set_aside_after(step, "damaged")
                log.info("Resuming from the checkpoint of step %d", step)
                return step
        return None

    def go_back_to(self, step: int) -> None:
        if step not in (steps := self.steps()):
            kept = f"choose from {', '.join(map(str, steps))}" if steps else "this run has none yet"
            raise UsageError(f"There is no checkpoint of step {step}; {kept}.")
        self._set_aside_after(step, "superseded")

    def _set_aside_after(self, step: int, why: str) -> None:
        for later in (each for each in self.steps() if each > step):
            places = (self._folder / f"{why}-{number}-step-{later}" for number in count(1))
            place = next(place for place in places if not place.exists())
            move_durably(self.path(later), place)
            log.warning("The checkpoint of step %d is now in %s, which you may delete.", later, place)

    async def _clear_unfinished(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._unfinished, ignore_errors=True)
