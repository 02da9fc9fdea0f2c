"""Models as judges."""

from commonweight.environments.grading.judges.endpoint import EndpointJudge
from commonweight.environments.grading.judges.local import LocalJudge
from commonweight.environments.grading.reward import Reward
from commonweight.environments.source_config import JudgeConfig


def open_judge(config: JudgeConfig) -> Reward:
    return EndpointJudge(config) if config.url else LocalJudge(config)
