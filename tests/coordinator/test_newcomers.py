from commonweight.coordinator.scheduler import ActiveTask, Newcomers


def test_newcomers_have_a_hand_in_half_the_tasks_while_established_nodes_are_here():
    newcomers, jobs = Newcomers(), [ActiveTask(str(number), 1.0) for number in range(30)]
    for job in jobs[:20] * 2:
        newcomers.add(job, by_newcomer=True)
    assert newcomers.room(80, now=0) > 80 and newcomers.at_risk(80, now=0) == 0
    newcomers.hear_established(now=0)
    assert (newcomers.room(80, now=1), newcomers.at_risk(80, now=1)) == (30, 20)
    assert (newcomers.room(0, now=1), newcomers.at_risk(0, now=1)) == (-10, 10)
    for job in jobs[:20] * 2:
        newcomers.remove(job, by_newcomer=True)
    assert newcomers.room(2, now=1) == 1
    assert newcomers.room(2, now=1000) > 2
