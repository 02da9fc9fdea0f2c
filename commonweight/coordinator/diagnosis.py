"""What a run is waiting for, in words. A run that is alive but going nowhere says why."""

from dataclasses import dataclass

_MANY_FLAT_GROUPS = 8


@dataclass(frozen=True)
class Snapshot:
    state: str
    trainer_is_busy: bool
    nodes: int
    calibrated: bool
    bans_paused: bool
    banned: int
    generating: int
    to_verify: int
    queued: int
    needed: int
    flat_in_a_row: int


def diagnose(run: Snapshot) -> str:
    if run.trainer_is_busy:
        return {"starting": "the model to load", "warming up": "the warm-up"}.get(run.state, "the trainer")
    if not run.nodes and not run.to_verify:
        return f"an honest node to join ({run.banned} banned so far)" if run.banned else "a node to join"
    if not run.calibrated:
        return "the verifier to calibrate its thresholds"
    if run.bans_paused:
        return "a look at the verifier: most established nodes drift from it together, so bans are paused"
    if run.flat_in_a_row >= _MANY_FLAT_GROUPS:
        return (
            f"rewards that differ within a group: in the last {run.flat_in_a_row} they were all equal, "
            "so the problems may be too hard or too easy, or the reward broken"
        )
    goal = "for the evaluation" if run.state == "evaluating" else f"({run.queued} of {run.needed} groups are ready)"
    if run.to_verify > run.generating:
        return f"the verifier to replay {run.to_verify} results {goal}"
    if run.generating:
        return f"nodes to answer {run.generating} leases {goal}"
    return f"nodes to fetch the policy and take leases {goal}"
