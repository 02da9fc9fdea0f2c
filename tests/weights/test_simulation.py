"""Set COMMONWEIGHT_SEED to repeat a failure, or to try other seeds."""

import os
from bisect import bisect_left

import pytest

from commonweight.weights.tracker import SEEKS_PER_S
from tests.weights.simulation import HOARDER, LIAR, STALLER, Simulation

SEEDS = [int(os.environ["COMMONWEIGHT_SEED"])] if "COMMONWEIGHT_SEED" in os.environ else range(3)
SLOWEST = 1  # block a second; the fastest are 30 times that


@pytest.fixture(params=SEEDS)
def seed(request):
    print(f"COMMONWEIGHT_SEED={request.param}")  # shown if the test fails
    return request.param


def add_mixed(simulation, count, **traits):
    rng = simulation.rng
    speeds = [SLOWEST, 30 * SLOWEST, *(SLOWEST * 30 ** rng.random() for _ in range(count - 2))]
    return [simulation.add(speed, delay_s=rng.uniform(0.005, 0.1), **traits) for speed in speeds]


def test_equal_links_are_all_kept_busy_by_one_copy(seed):
    simulation = Simulation(seed, origin_speed=6)
    for _ in range(8):
        simulation.add(6)
    simulation.publish(240)
    assert simulation.run(limit_s=200) < 1.4 * 240 / 6
    assert simulation.origin_copies < 1.05


def test_slow_nodes_do_not_hold_up_fast_ones(seed):
    simulation = Simulation(seed, origin_speed=100)
    _, fastest, *_ = add_mixed(simulation, 30)
    simulation.publish(96)
    assert simulation.run(limit_s=500) < 1.3 * 96 / SLOWEST
    assert fastest.finished_at < 0.5 * 96 / SLOWEST
    assert simulation.origin_copies < 1.5
    assert simulation.sent < 1.15 * 30 * 96


@pytest.mark.parametrize("dialable", [0, 1])
def test_nodes_that_hardly_anyone_can_serve_are_served_by_the_origin(seed, dialable):
    simulation = Simulation(seed, origin_speed=100)
    for number in range(20):
        simulation.add(SLOWEST / 4 if number < dialable else 10, dialable=number < dialable)
    simulation.publish(32)
    simulation.run(limit_s=250)
    assert max(node.finished_at for node in simulation.nodes.values() if not node.dialable) < (90 if dialable else 10)


def test_everyone_honest_gets_every_bundle_despite_liars_loss_churn_and_a_partition(seed):
    simulation = Simulation(seed, origin_speed=10, loss=0.01)
    rng, honest = simulation.rng, add_mixed(simulation, 32) + add_mixed(simulation, 8, dialable=False)
    for conduct in (LIAR, STALLER, HOARDER):
        add_mixed(simulation, 3, conduct=conduct)
    leaving, restarting, cut_off = rng.sample(honest, 6), rng.sample(honest, 6), rng.sample(honest, 14)
    for node in [*leaving, *restarting]:
        simulation.after(rng.uniform(1, 15), simulation.stop, node)
    for node in restarting:
        simulation.after(rng.uniform(15, 25), simulation.restart, node)
    for node in cut_off:
        simulation.after(5, setattr, node, "side", 1)
        simulation.after(35, setattr, node, "side", 0)

    for blocks in (48, 3, 3):
        simulation.publish(blocks)
        simulation.run(limit_s=200)
        assert all(node.held.bit_count() == blocks for node in honest if node.online)
        assert simulation.origin_sent < 8 * blocks
        assert max(simulation.lies.values(), default=0) <= 2  # once, and once more after a restart


def test_a_thousand_nodes_cost_the_origin_a_few_copies_and_few_requests():
    simulation = Simulation(SEEDS[0], origin_speed=12)
    add_mixed(simulation, 1000)
    simulation.publish(4)
    simulation.run(limit_s=90)
    assert simulation.origin_copies < 4
    # Each asks once at the start. After that they keep to the tracker's pace.
    later = len(simulation.seeks) - bisect_left(simulation.seeks, 1.0)
    assert later < 2 * SEEKS_PER_S * simulation.now
