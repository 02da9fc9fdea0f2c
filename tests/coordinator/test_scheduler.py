from commonweight.coordinator.scheduler import Job, Scheduler, WantedTurn
from commonweight.protocol.messages import Context

HELD = {"old": 3, "new": 4}


def want(scheduler, name, members=4, max_tokens=10, **settings):
    job = Job(name, 1.0, **settings)
    for member in range(members):
        scheduler.want(WantedTurn(job, member, 0, Context(None, b"abcd"), None, 10, max_tokens, []))


def grant(scheduler, node="a", held=HELD, turns=100, tokens=100_000, now=0.0):
    return scheduler.grant(node, held, turns, tokens, backlog=0, now=now)


def shape(grants):
    return [(each.turns[0].job.name, len(each.turns), each.policy, each.attempt) for each in grants]


def test_the_oldest_tasks_go_first_whole_and_on_the_newest_policy():
    scheduler = Scheduler()
    for name in "xyz":
        want(scheduler, name)
    assert shape(grant(scheduler, turns=10)) == [("x", 4, "new", 0), ("y", 4, "new", 0)]
    assert shape(grant(scheduler)) == [("z", 4, "new", 0)]
    assert grant(scheduler) == []


def test_a_group_is_split_only_for_a_node_too_small_for_it():
    scheduler = Scheduler()
    want(scheduler, "x")
    assert grant(scheduler, tokens=19) == []
    assert shape(grant(scheduler, tokens=65)) == [("x", 3, "new", 0)]
    assert shape(grant(scheduler)) == [("x", 1, "new", 0)]


def test_turns_that_come_back_keep_their_place_and_get_a_new_attempt():
    scheduler = Scheduler()
    want(scheduler, "x", first_attempt=5)
    want(scheduler, "y")
    for turn in grant(scheduler, turns=4)[0].turns:
        scheduler.want(turn)
    assert shape(grant(scheduler)) == [("x", 4, "new", 6), ("y", 4, "new", 0)]


def test_a_node_gets_only_work_that_its_policies_suit():
    scheduler = Scheduler()
    want(scheduler, "too new", min_step=5)
    want(scheduler, "pinned elsewhere", policy="first")
    want(scheduler, "pinned", policy="old")
    assert grant(scheduler, held={}) == []
    assert shape(grant(scheduler)) == [("pinned", 4, "old", 0)]


def test_time_grows_with_the_cap_and_with_a_nodes_slowness():
    def seconds(node, max_tokens):
        want(scheduler, "x", max_tokens=max_tokens)
        return grant(scheduler, node)[0].seconds

    scheduler = Scheduler()
    for node, took in (("fast", 50), ("slow", 100)):
        want(scheduler, "x", max_tokens=100)
        scheduler.record_speed(grant(scheduler, node)[0], ended_at=took)
    assert seconds("fast", 100) < seconds("fast", 10_000) < seconds("slow", 10_000)
    assert seconds("slow", 100) > 100


def test_a_node_far_slower_than_the_swarm_cannot_hold_a_task_for_hours():
    scheduler = Scheduler()
    for node, took in (("a", 2), ("b", 2), ("wedged", 3000)):
        want(scheduler, "x", max_tokens=500)
        scheduler.record_speed(grant(scheduler, node)[0], ended_at=took)
    want(scheduler, "x", max_tokens=500)
    assert grant(scheduler, "wedged")[0].seconds < 300
