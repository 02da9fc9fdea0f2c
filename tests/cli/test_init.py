import re
from pathlib import Path

from commonweight.coordinator.config import load_config
from commonweight.coordinator.preparation import read_data
from tests.commands import commonweight


async def test_init_writes_a_config_whose_data_and_rewards_work_and_overwrites_nothing(tmp_path):
    folder = tmp_path / "my project"
    assert commonweight("init", folder).returncode == 0
    config = load_config(folder / "run.toml")
    [environment] = read_data(config).environments
    problem = environment.problem(environment.training_rows[0])
    async with environment:
        grade = await environment.grader.grade(problem, f"1 + 1 = 2</think>{problem.answer}", problem.answer)
    assert (grade.accuracy, grade.parts["shows_work"]) == (1, 1)

    # The settings that are commented out are real ones.
    (folder / "all.toml").write_text(re.sub(r"(?m)^# (?=\w+ = |\[swarm])", "", (folder / "run.toml").read_text()))
    assert load_config(folder / "all.toml").budget.force

    (folder / "run.toml").unlink()
    (folder / "train.jsonl").write_text("mine")
    refused = commonweight("init", folder)
    assert refused.returncode == 2 and "already exists" in refused.stderr
    assert (folder / "train.jsonl").read_text() == "mine" and not (folder / "run.toml").exists()


def test_the_intellect_2_recipe_loads():
    config = load_config(Path(__file__).parents[2] / "examples/intellect-2.toml")
    assert (config.budget.alpha, config.budget.budgets[-1]) == (0.0003, 10_000)
