import pytest

from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.budgets import Reply, cost, read_reply, wording

TARGET = BudgetConfig(tokens=[8], weight=1.0)
MAX = BudgetConfig(mode="max", tokens=[8], weight=1.0)


@pytest.mark.parametrize(
    ("pieces", "opened", "thinking", "answer"),
    [
        ("a|b|</think>| 5", True, 2, "5"),
        ("<think>|a|b|</think>| 5", False, 3, "5"),
        ("a|b|</|think|>| 5", True, 2, "5"),
        ("a|b|.</|th|ink|>5", True, 2, "5"),
        ("</think>|5", True, 0, "5"),
        ("a|b|</think>", True, 2, ""),
        ("It| is| 5", False, 3, "It is 5"),
        ("It| is| 5", True, 3, ""),
        ("<think>|It| is| 5", False, 4, ""),
        ("a|</think>|4|</think>|5", True, 1, "5"),
        ("a|</think>|5|<think>|6", True, 1, "5"),
    ],
)
def test_thought_and_answer_with_opened_absent_unclosed_and_repeated_tags(pieces, opened, thinking, answer):
    words = pieces.split("|")
    reply = read_reply(TARGET, range(len(words)), lambda ids: "".join(words[i] for i in ids), opened)
    assert (reply.thinking_tokens, reply.answer) == (thinking, answer)


@pytest.mark.parametrize(
    ("config", "budget", "thinking", "expected"),
    [
        (TARGET, 8, 8, 0),
        (TARGET, 8, 0, 0.5),
        (TARGET, 8, 32, 0.75),
        (TARGET, 0, 3, 0.75),
        (MAX, 8, 0, 0),
        (MAX, 8, 16, 0.5),
        (BudgetConfig(tokens=[8], weight=0.5), 8, 16, 0.25),
        (BudgetConfig(tokens=[8], alpha=0.0003), 1000, 3000, 0.6),
        (BudgetConfig(mode="off"), None, 100, 0),
    ],
)
def test_the_cost_of_a_miss(config, budget, thinking, expected):
    assert cost(config, budget, Reply("", thinking, "5")) == pytest.approx(expected)


@pytest.mark.parametrize("config", [TARGET, MAX])
@pytest.mark.parametrize("budget", [0, 1, 8, 4096])
def test_right_beats_wrong_at_every_length_and_an_empty_answer_never_wins(config, budget):
    lengths = [0, 1, budget, 2 * budget + 1, 262_144]
    right = [1 - cost(config, budget, Reply("", n, "5")) for n in lengths]
    wrong = [0 - cost(config, budget, Reply("", n, "6")) for n in lengths]
    empty = [0 - cost(config, budget, Reply("", n, "")) for n in lengths]
    assert min(right) > max(wrong) >= min(wrong) > max(empty)


def test_the_wording_tells_the_budget_and_leaves_other_braces_alone():
    assert wording(TARGET, 8) == ("Think for 8 tokens.", "")
    assert wording(MAX, 8) == ("Think for at most 8 tokens.", "")
    config = BudgetConfig(tokens=[8], instruction=r"Use \boxed{}.", prefill="<think>{budget}")
    assert wording(config, 8) == (r"Use \boxed{}.", "<think>8")
