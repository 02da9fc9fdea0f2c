"""An episode of 50 turns outlives its node and several policies, and holds up no step."""

import re
import signal

import pytest

from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Group, Step
from commonweight.protocol.messages import Lease
from tests.commands import Daemon, commonweight, report, wait_until
from tests.toy import toy_tokenizer, write_rows, write_toy_inputs

CONFIG = """
model = "model"
steps = 100000

[[environment]]
kind = "talk.py:Talk"
data = "talks.jsonl"
max_turns = 50
max_lag = 4
tool_timeout_s = 1000

[sampling]
group_size = 2
max_tokens = 3
by_pass_rate = false

[train]
groups_per_step = 1
learning_rate = 1e-4
max_lag = 1
checkpoint_every = 100000
device = "cpu"

[verification]
precision = "float32"
device = "cpu"
"""
# The first task is long, and waits for the test at turns 10 and 30. The others are short, and end only when it says so.
TALK = """
import itertools, time
from pathlib import Path
from commonweight import Environment

HERE, first, endings = Path(__file__).parent, {}, itertools.count()

def wait_for(name):
    (HERE / f"waiting for {name}").touch()
    while not (HERE / name).exists():
        time.sleep(0.05)

class Talk(Environment):
    def respond(self, reply):
        turn = len(self.messages) // 2
        if first.setdefault("id", self.row["id"]) != self.row["id"]:
            return wait_for("short ones")
        if turn in (10, 30):
            wait_for(f"turn {turn}")
        return "so" if turn < 50 else None

    def turn_reward(self):
        return 0.5

    def reward(self, answer):
        return next(endings) % 7
"""
TEMPLATE = "{% for m in messages %}{{ m.content }} <eos> {% endfor %}"


def records(run, kind):
    with read_ledger(run) as ledger:
        return list(ledger.records(kind))


def long_step(run):
    return next((step for step in records(run, Step) if step.masked_by_turn.get(10)), None)


@pytest.mark.timeout(1500)
def test_an_episode_of_50_turns_spans_policies_and_nodes_and_is_trained_on(tmp_path):
    config, run, tokenizer = write_toy_inputs(tmp_path), tmp_path / "run", toy_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "model")
    config.write_text(CONFIG)
    (tmp_path / "talk.py").write_text(TALK)
    write_rows(tmp_path / "talks.jsonl", [{"id": number, "question": "red"} for number in range(2000)])

    def node(name):
        return Daemon(tmp_path / f"{name}.log", "node", invite, "--home", tmp_path / name, "--device", "cpu")

    def take_steps_during(turn):
        wait_until((tmp_path / f"waiting for {turn}").exists, operator)
        goal = len(records(run, Step)) + 5
        (tmp_path / "short ones").touch()
        operator.wait_for_log(f"Step {goal}/")
        (tmp_path / "short ones").unlink()

    with Daemon(tmp_path / "run.log", "run", config, "--dir", run) as operator:
        invite = operator.first_line()
        with node("first") as first:
            take_steps_during("turn 10")
            (tmp_path / "turn 10").touch()
            first.kill()
        with node("second"):
            take_steps_during("turn 30")
            (tmp_path / "turn 30").touch()
            step = wait_until(lambda: long_step(run), operator)
            operator.send_signal(signal.SIGINT)
            assert operator.wait(200) == 0

    [group] = [group for group in records(run, Group) if len(group.episodes[0].turns) == 50]
    with read_ledger(run) as ledger:
        leases = [ledger.message(lease, Lease).message for lease, _ in group.episodes[1].turns]
        last, index = group.episodes[1].turns[-1]
        name = f"{ledger.verdict_on(last).message.result}:{index + 1}"
        whole_prompt = ledger.tokens_of(leases[-1].prompts[leases[-1].turns[index].prompt])
    assert max(len(context.tokens) for lease in leases for context in lease.prompts) <= 4 * (3 + 3)

    episode = report("proof", "show", run, name)["episode"]
    turns = episode["turns"]
    assert [token for turn in turns for token in turn["given"] + turn["tokens"]] == whole_prompt + turns[-1]["tokens"]
    assert len({turn["step"] for turn in turns}) >= 3 and turns[0]["node"] != turns[-1]["node"]
    assert all(len(turn["margins"]) == len(turn["tokens"]) and turn["reward"] == 0.5 for turn in turns)
    assert episode["trained_step"] == step.step
    assert (
        step.metrics["tokens"] > 0 and step.masked_by_turn.keys() >= set(range(1, 11)) and 50 not in step.masked_by_turn
    )

    shown = commonweight("proof", "show", run, name).stdout
    assert re.findall(r"^turn (\d+) ", shown, re.MULTILINE) == [str(number) for number in range(1, 51)]
    assert shown.count("given: ") == 50 and f"trained on in step {step.step}" in shown
    audited = commonweight("audit", run)
    assert audited.returncode == 0, audited.stdout + audited.stderr
