"""Turns what a model wrote into a reward. Whatever can't be scored raises `RewardError`, and is never a zero."""

from commonweight.environments.grading.grader import Grade, Grader
from commonweight.environments.grading.rewards import Attempt, Reward

__all__ = ["Attempt", "Grade", "Grader", "Reward"]
