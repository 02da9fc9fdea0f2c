"""One episode, turn by turn. Training and evaluation both play it here.

Whatever the model gets wrong is answered with an error that it can read, and counted. What goes wrong on our side
raises `RewardError`, so that it is never taken for the model's doing.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from commonweight.environments import budgets
from commonweight.environments.agents.calls import Call
from commonweight.environments.agents.cues import Cue, Cues
from commonweight.environments.agents.dialects import calling
from commonweight.environments.agents.partner import Partner
from commonweight.environments.agents.toolbox import ERROR_MARK, ToolError
from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.grading import Grader
from commonweight.environments.interface import Sampler, Score
from commonweight.environments.rows import Message, Problem
from commonweight.errors import UsageError

_COUNTED = ("turns", "tool_calls", "malformed_calls", "failed_calls", "cut_results", "turn_limit", "token_limit")


@dataclass(frozen=True)
class Rules:
    """What all episodes of an environment share."""

    config: EnvironmentConfig
    budget: BudgetConfig
    max_tokens: int
    cues: Cues
    grader: Grader


@dataclass
class AgentEpisode:
    rules: Rules
    problem: Problem
    budget: int | None
    partner: Partner
    sample: Sampler
    _messages: list[Message] = field(default_factory=list)
    _replies: list[budgets.Reply] = field(default_factory=list)
    _turn_rewards: list[float | None] = field(default_factory=list)
    _turn_parts: dict[str, float] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(_COUNTED, 0)))
    _length: int = 0
    _thought: int = 0
    _answered: bool = False  # the last turn called no tool

    async def play(self) -> Score:
        cues = self.rules.cues
        self._record(self.partner.prompt)
        cue = cues.first(self.partner.prompt, list(self.partner.tools.values()), self.budget)
        if self._room_after(cue) < 1:
            raise UsageError(
                f"{self.problem.row.place} has a prompt of {len(cue.tokens)} tokens, which leaves no room for a turn "
                "within the model's context and max_episode_tokens; shorten it."
            )
        while heard := await self._take_turn(cue):
            cue = cues.next(heard, not self._replies[-1].cut_off, self._budget_left())
            self._counts["turn_limit"] = int(len(self._replies) == self.rules.config.max_turns)
            self._counts["token_limit"] = int(self._room_after(cue) < 1)
            if self._met_limit:
                break
        return await self._score()

    @property
    def _met_limit(self) -> bool:
        return bool(self._counts["turn_limit"] or self._counts["token_limit"])

    async def _take_turn(self, cue: Cue) -> list[Message]:
        """Returns what the model is to hear next, which is nothing once the episode is over."""
        reply = await self._sample_reply(cue)
        content, calls, fault = self._read(reply.answer)
        self._answered = not (calls or fault)
        self._record([calling(content, calls)])
        judged = await self.rules.grader.grade_turn(self.problem, self._messages)
        if fault:
            self._counts.update(["tool_calls", "malformed_calls"])
            heard = [self._result("error", ERROR_MARK + fault)]
        elif calls:
            heard = [self._result(call.name, await self._make(call)) for call in calls]
        else:
            response = await self.partner.respond(content)
            heard = [] if response is None else [{"role": "user", "content": self._fitted(response)}]
        self._record(heard)
        reward, done = await self.partner.end_turn()
        self._turn_rewards += [None] * (reply.calls - 1) + [reward + (judged.reward if judged else 0)]
        for name, part in judged.parts.items() if judged else ():
            self._turn_parts[name] = self._turn_parts.get(name, 0) + part
        return [] if done else heard

    async def _sample_reply(self, cue: Cue) -> budgets.Reply:
        rules, cap = self.rules, min(self.rules.max_tokens, self._room_after(cue))
        reply = await budgets.sample_reply(
            rules.budget, self._budget_left(), rules.cues.chat, self.sample, cue.tokens, cap, cue.opened
        )
        self._replies.append(reply)
        self._counts["turns"] += 1
        self._length += len(cue.tokens) + len(reply.tokens)
        self._thought += reply.thinking_tokens
        return reply

    def _read(self, answer: str) -> tuple[str, list[Call], str]:
        """The text, the calls, and what is wrong with them."""
        if not self.partner.tools:
            return answer, [], ""
        try:
            return *self.rules.cues.dialect.read(answer, self.partner.tools), ""
        except ToolError as fault:
            return answer, [], str(fault)

    async def _make(self, call: Call) -> str:
        self._counts["tool_calls"] += 1
        if fault := self.partner.fault_in(call):
            self._counts["malformed_calls"] += 1
            return ERROR_MARK + fault
        try:
            return await self.partner.call(call)
        except ToolError as error:
            self._counts["failed_calls"] += 1
            return ERROR_MARK + str(error)

    def _result(self, name: str, text: str) -> Message:
        return {"role": "tool", "name": name, "content": self._fitted(text)}

    def _fitted(self, text: str) -> str:
        fitted = self.rules.cues.fitted(text)
        self._counts["cut_results"] += fitted != text
        return fitted

    def _record(self, messages: Sequence[Message]) -> None:
        self._messages += messages
        self.partner.hear(messages)

    def _room_after(self, cue: Cue) -> int:
        limit = self.rules.config.max_episode_tokens
        room = self.sample.room if limit is None else min(self.sample.room, limit - self._length)
        return room - len(cue.tokens)

    def _budget_left(self) -> int | None:
        if self.budget is None or self.rules.config.budget_per == "turn":
            return self.budget
        return max(self.budget - self._thought, 0)

    async def _score(self) -> Score:
        last = self._replies[-1]
        completion, answer = (last.text, last.answer) if self._answered else ("", "")
        accuracy = await self.partner.reward(answer)
        grade = await self.rules.grader.grade(
            self.problem, completion, answer, conversation=self._messages, accuracy=accuracy
        )
        # Every token is paid for once, and misses are averaged, so that more turns can't cost more than `weight`.
        sampled = sum(reply.sampled_tokens for reply in self._replies)
        per_turn = self.budget is not None and self.rules.config.budget_per == "turn"
        measured = self._replies if per_turn else [replace(last, thinking_tokens=self._thought)]
        cost = fmean(budgets.cost(self.rules.budget, self.budget, replace(r, sampled_tokens=sampled)) for r in measured)
        return Score(
            reward=grade.reward - cost,
            accuracy=grade.accuracy,
            thinking_tokens=round(self._thought / len(measured)),
            cut_off=last.cut_off or self._met_limit,
            parts=grade.parts | self._turn_parts,
            turn_rewards=self._turn_rewards,
            counts=dict(self._counts) | self.partner.counts,
        )
