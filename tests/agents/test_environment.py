"""The user's own `Environment`."""

import asyncio
import subprocess
import sys

import pytest

from commonweight.errors import RewardError, UsageError
from tests.agents.scripted import call, chat_with, environment, play

GAME = '''
import os, sqlite3, time
from pathlib import Path
from commonweight import Environment

class Guess(Environment):
    def __init__(self, row):
        self.secret, self.guesses = row["secret"], []
        self.db = sqlite3.connect(":memory:")  # refuses any thread but this one

    def prompt(self):
        return f"Guess my number below {self.row['below']}."

    def tools(self):
        return [self.give_up]

    def give_up(self, reason: str) -> str:
        """Ends the game."""
        self.db.execute("SELECT 1")
        self.done = True
        return "Pity."

    async def respond(self, reply):
        self.guesses.append(int(reply))
        if self.guesses[-1] != self.secret:
            return "Higher." if self.guesses[-1] < self.secret else "Lower.<eos>"

    def turn_reward(self):
        return -0.25 * (self.messages[-1]["role"] == "user")

    def reward(self, answer):
        while answer == "07" and not Path(__file__).with_name("go").exists():
            time.sleep(0.01)
        if answer == "007":
            os._exit(1)
        return float("nan") if answer == "+7" else len(self.messages) * (answer == str(self.secret))

    def close(self):
        with Path(__file__).with_name("closed").open("a") as file:
            print(*self.guesses, file=file)

class Plain(Environment):
    pass

class Broken(Environment):
    def prompt(self):
        return self.row["absent"]

class Wordy(Environment):
    def prompt(self):
        return "x" * 4_000_001

class Lavish(Environment):
    def turn_reward(self):
        return self.row["turn"]

    def reward(self, answer):
        return self.row["outcome"]

class Stuck(Environment):
    def reward(self, answer):
        time.sleep(1000)

class Other:
    pass
'''
ROWS = [{"secret": 7, "below": 10}, {"secret": 2, "below": 5}]


def own(folder, name, rows=ROWS, **settings):
    (folder / "game.py").write_text(GAME)
    return environment(folder, rows, **{"kind": f"game.py:{name}", "tool_timeout_s": 300} | settings)


async def test_each_episode_has_its_own_state_rewards_and_ending(tmp_path):
    async with own(tmp_path, "Guess") as source:
        (won, sample), (quit_, _) = await asyncio.gather(
            play(source, "5", "<think>Up.</think>9", "7"), play(source, "1", call("give_up", reason=""), row=1)
        )
        assert (
            chat_with().decode(source.make_task(source.training_rows[0], None, chat_with()).prompt) == sample.given[0]
        )
    assert "Ends the game." in sample.given[0] and "below 10." in sample.given[0]
    assert sample.given[1:] == ["<|user|>Higher.<eos><|assistant|>", "<|user|>Lower.<eos><eos><|assistant|>"]
    assert sample.tokens.count(chat_with().stop[0]) == 7
    assert (won.reward, won.turn_rewards) == (6, [-0.25, -0.25, 0])
    assert (quit_.reward, quit_.turn_rewards, quit_.cut_off, quit_.counts["failed_calls"]) == (0, [-0.25, 0], False, 0)
    assert {"5 9 7", "1"} <= set((tmp_path / "closed").read_text().splitlines())


async def test_faults_are_errors_and_never_rewards_and_a_blocked_episode_holds_up_no_other(tmp_path):
    async with own(tmp_path, "Guess") as source:
        for reply, cause in [
            ("x", r"line 1: Guess.respond raised ValueError .* at line 24; mend game.py"),
            ("+7", "Guess.reward returned nan"),
            ("007", "Guess failed at `reward`. It crashed"),
        ]:
            with pytest.raises(RewardError, match=cause):
                await play(source, reply)
        blocked = asyncio.create_task(play(source, "07"))
        assert (await play(source, "1", "2", "7"))[0].reward == 6 and not blocked.done()
        (tmp_path / "go").touch()
        assert (await blocked)[0].reward == 0


async def test_a_huge_reward_for_a_turn_or_the_outcome_is_an_error(tmp_path):
    rows = [{"question": "?", "turn": 1.7e308, "outcome": 0}, {"question": "?", "turn": 0, "outcome": -1.7e308}]
    async with own(tmp_path, "Lavish", rows) as source:
        for row, method in enumerate(["turn_reward", "reward"]):
            with pytest.raises(RewardError, match=rf"Lavish\.{method} returned -?1\.7e\+308"):
                await play(source, "Yes.", row=row)


async def test_a_method_that_hangs_is_an_error(tmp_path):
    async with own(tmp_path, "Stuck", [{"question": "Well?"}], tool_timeout_s=2) as source:
        with pytest.raises(RewardError, match="took over 2 s"):
            await play(source, "Yes.")


async def test_with_nothing_overridden_it_is_one_question_and_its_answer(tmp_path):
    async with own(tmp_path, "Plain", [{"question": "Which?", "answer": "red"}], system="Be brief.") as source:
        score, sample = await play(source, "red")
    assert (score.reward, sample.given) == (1, ["<|system|>Be brief.<eos><|user|>Which?<eos><|assistant|>"])


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("Other", ROWS, "has no environment 'Other'"),
        ("Plain", [{"question": "Which?"}], "line 1 has no answer"),
        ("Stuck", ROWS, "line 1 has no prompt; add one, or define Stuck.prompt"),
        ("Wordy", [{"answer": "red"}], "line 1: What Wordy.prompt returned has over 4,000,000 characters"),
        ("Broken", [{"answer": "red"}], r"Broken.prompt raised KeyError \('absent'\)"),
    ],
)
async def test_a_bad_environment_is_explained_before_any_work(tmp_path, name, rows, cause):
    with pytest.raises(UsageError, match=cause):
        async with own(tmp_path, name, rows):
            pass


def test_the_class_imports_nothing_heavy():
    code = "import sys; from commonweight import Environment; assert not {'msgspec', 'asyncio'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
