"""The life of a lease, from a wanted turn to a signed verdict.

Every lease ends in exactly one outcome, and only in `settle`. A turn goes back to its episode only if it was
accepted; otherwise it is leased again, with a new seed.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from commonweight.coordinator.episodes import VerifiedTurn
from commonweight.coordinator.folder import Signer
from commonweight.coordinator.membership import load_standings
from commonweight.coordinator.nodes import Cooldowns, Nodes
from commonweight.coordinator.scheduler import Grant, Newcomers, NodeCapacity, Scheduler, WantedTurn
from commonweight.errors import ProtocolError
from commonweight.ledger.records import Assignment
from commonweight.ledger.writer import Ledger
from commonweight.model.config import vocab_size
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid, PeerId, content_id
from commonweight.protocol.limits import MAX_OFFER_TURNS, MAX_TEXT_CHARACTERS
from commonweight.protocol.messages import Ask, Lease, Outcome, Result, Terms, Turn, Verdict
from commonweight.protocol.tokens import unpack_tokens
from commonweight.runtime.tasks import Change
from commonweight.verification.checks import Finding, check_shape
from commonweight.weights.store import Policy

log = logging.getLogger(__name__)


@dataclass(eq=False)
class OpenLease:
    signed: Signed[Lease]
    grant: Grant
    policy: Policy
    terms: Terms
    prompts: list[list[int]]  # one for each turn, in full
    by_newcomer: bool
    result: Signed[Result] | None = None


@dataclass(frozen=True)
class _Waiter:
    prompt: list[int]
    future: asyncio.Future[VerifiedTurn]


class Dispatcher:
    def __init__(self, ledger: Ledger, signer: Signer, change: Change, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._signer = signer
        self._change = change
        self._clock = clock
        self._number = ledger.lease_count()
        self._waiters: dict[WantedTurn, _Waiter] = {}
        self.scheduler = Scheduler()
        self.standings = load_standings(ledger)
        self._cooldowns = Cooldowns()
        self._newcomers = Newcomers()
        self.roster = Nodes()
        self.open: dict[Cid, OpenLease] = {}
        self.to_verify: dict[Cid, OpenLease] = {}  # those with a result, in the order that they came
        self._of_node: dict[PeerId, list[OpenLease]] = {}
        self.owed_receipts: set[PeerId] = set()

    async def request(self, turn: WantedTurn, prompt: list[int]) -> VerifiedTurn:
        waiter = self._waiters[turn] = _Waiter(prompt, asyncio.get_running_loop().create_future())
        self.scheduler.want(turn, self._clock())
        self._change.notify()
        try:
            return await waiter.future
        finally:
            del self._waiters[turn]
            self.scheduler.withdraw(turn)

    def of(self, node: PeerId) -> list[OpenLease]:
        return list(self._of_node.get(node, ()))

    def is_cooling_down(self, node: PeerId) -> bool:
        return self._cooldowns.is_waiting(node, self._clock())

    def debt(self, node: PeerId) -> float:
        return self._cooldowns.debt(node)

    def policies_in_use(self) -> set[Cid]:
        return {lease.policy.id for lease in self.open.values()}

    def tasks_at_risk(self) -> int:
        return self._newcomers.at_risk(self.scheduler.waiting_tasks, self._clock())

    def room_for_newcomers(self) -> int:
        return self._newcomers.room(self.scheduler.waiting_tasks, self._clock())

    def issue(
        self, node: PeerId, ask: Ask, policies: Mapping[Cid, Policy], terms: Signed[Terms], tasks: int = MAX_OFFER_TURNS
    ) -> list[Signed[Lease]]:
        """For at most `tasks` tasks."""
        if self.is_cooling_down(node):
            return []
        unsettled, standing = self.of(node), self.standings.of(node)
        if standing.on_probation:
            tasks = min(tasks, self.room_for_newcomers(), tasks if standing.accepted_tokens else 1 - len(unsettled))
        else:
            self._newcomers.hear_established(self._clock())
        applicant = NodeCapacity(
            node,
            held={cid: policies[cid].message.step for cid in ask.policies if cid in policies},
            turns=min(ask.turns, self.standings.quota(node) - sum(len(lease.grant.turns) for lease in unsettled)),
            tokens=ask.tokens,
            tasks=tasks,
            backlog=sum(turn.max_tokens for lease in unsettled if not lease.result for turn in lease.grant.turns),
            established=not standing.on_probation,
        )
        grants = self.scheduler.grant(applicant, self._clock())
        return [self._sign_lease(grant, policies[grant.policy], terms, ask) for grant in grants]

    def receive(self, result: Signed[Result]) -> bool:
        """False if the signer was never given that lease. Sending a result again changes nothing."""
        lease = self.open.get(result.message.lease)
        if lease is None:
            verdict = self._ledger.verdict_on(result.message.lease)
            return verdict is not None and verdict.message.node == result.signer
        if lease.grant.node != result.signer:
            return False
        if len(result.raw) > lease.signed.message.max_result_bytes:
            raise ProtocolError("The result is larger than its lease allows.")
        if lease.result is None:
            self._ledger.add_result(result)
            lease.result = result
            self.to_verify[lease.signed.id] = lease
            if self._ends_backlog(lease):
                self._time(lease)
            if rejection := check_shape(lease.signed.message, result.message, vocab_size(lease.policy.message.config)):
                self.settle(lease, rejection)
            self._change.notify()
        return True

    def expire(self) -> None:
        now = self._clock()
        self.roster.remove_silent(now)
        for lease in [lease for lease in self.open.values() if not lease.result]:
            if lease.grant.node not in self.roster:
                self.settle(lease, Finding(Outcome.LOST, "the node fell silent"))
            elif now > lease.grant.deadline:
                self._time(lease)
                self.settle(lease, Finding(Outcome.LATE, f"no result came within {lease.grant.seconds} s"))

    def settle(self, lease: OpenLease, finding: Finding, *, blameless: bool = False) -> None:
        if lease.signed.id not in self.open:
            return  # a ban ended it while it was being replayed
        self._close(lease)
        node, turns = lease.grant.node, lease.grant.turns
        with self._ledger.transaction():
            self._record(lease.signed.id, node, lease.result.id if lease.result else None, finding)
            self._note_conduct(lease.grant, finding, blameless)
        for index, turn in enumerate(turns):
            waiter = self._waiters.get(turn)
            if waiter is None or waiter.future.done():
                continue  # its episode was given up
            if finding.outcome is Outcome.ACCEPTED:
                waiter.future.set_result(_verified(lease, index, finding))
            else:
                self.scheduler.want(turn, self._clock())
        if finding.outcome is Outcome.REJECTED:
            self._drop_work_of(node)
        self._change.notify()

    def follow_operator(self, bans: Mapping[PeerId, str]) -> None:
        """Take up the bans that another process has put in the ledger, or lifted."""
        for node in self.standings.bans.keys() - bans.keys():
            self._ledger.keep_standing(node, self.standings.unban(node))
        for node in bans.keys() - self.standings.bans.keys():
            self.standings.ban(node, bans[node])
            self._drop_work_of(node)
        self._change.notify()

    def clear_suspicion(self) -> None:
        for node, standing in self.standings.clear_suspicion().items():
            self._ledger.keep_standing(node, standing)

    def close_all(self) -> None:
        """End the leases that a stop, or an earlier crash, leaves open. That is no node's fault."""
        for open_lease in list(self.open.values()):
            self._close(open_lease)
        for lease, node, result in self._ledger.open_leases():
            self._record(lease, node, result, Finding(Outcome.UNCHECKED, "the coordinator stopped first"))

    def _note_conduct(self, grant: Grant, finding: Finding, blameless: bool) -> None:
        node, turns = grant.node, len(grant.turns)
        if finding.outcome is Outcome.ACCEPTED:
            self._cooldowns.accept(node, turns)
        elif finding.outcome in (Outcome.LATE, Outcome.LOST):
            # One outage ends many leases, and shrinks the quota only once.
            blameless |= grant.granted_at < self._cooldowns.wasted_at(node)
            self._cooldowns.waste(node, turns, self._clock())
        elif finding.outcome is Outcome.DOUBTFUL:
            self._cooldowns.waste(node, turns, self._clock())
        if not blameless:
            self._ledger.keep_standing(node, self.standings.record(node, finding, turns))

    def _open(self, lease: OpenLease) -> None:
        self.open[lease.signed.id] = lease
        self._of_node.setdefault(lease.grant.node, []).append(lease)
        self._newcomers.add(lease.grant.turns[0].job, lease.by_newcomer)
        if lease.by_newcomer:
            self._change.notify()  # another task may stand in for this one

    def _close(self, lease: OpenLease) -> None:
        del self.open[lease.signed.id]
        self.to_verify.pop(lease.signed.id, None)
        self._of_node[lease.grant.node].remove(lease)
        if not self._of_node[lease.grant.node]:
            del self._of_node[lease.grant.node]
        self._newcomers.remove(lease.grant.turns[0].job, lease.by_newcomer)

    def _ends_backlog(self, lease: OpenLease) -> bool:
        """Leases share a batch, so one that ends ahead of those given with it or before it shows no speed."""
        others = self._of_node[lease.grant.node]
        return all(other.result or other.grant.granted_at > lease.grant.granted_at for other in others)

    def _time(self, lease: OpenLease) -> None:
        grant, seconds = lease.grant, self._clock() - lease.grant.granted_at
        capped_per_second = self.scheduler.pace.record(grant.node, grant.backlog, seconds, not lease.by_newcomer)
        self.scheduler.pace.review(grant.node, len(grant.turns), self._clock())
        made = sum(len(turn.tokens) // 4 for turn in lease.result.message.turns) if lease.result else 0
        self.roster.note_speed(grant.node, capped_per_second * made / sum(turn.max_tokens for turn in grant.turns))

    def _drop_work_of(self, node: PeerId) -> None:
        log.warning("Banned node %s: %s", node, self.standings.bans[node])
        for lease in self.of(node):
            self.settle(lease, Finding(Outcome.LOST, "the node was banned"), blameless=True)

    def _sign_lease(self, grant: Grant, policy: Policy, terms: Signed[Terms], ask: Ask) -> Signed[Lease]:
        job = grant.turns[0].job
        prompts = list(dict.fromkeys(turn.prompt for turn in grant.turns))
        turns = [
            Turn(
                prompts.index(t.prompt),
                self._signer.seed(job.name, t.member, t.index, grant.attempt),
                t.max_tokens,
                t.stop,
            )
            for t in grant.turns
        ]
        signed = self._signer.sign(
            Lease(
                number=self._number,
                node=grant.node,
                terms=terms.id,
                policy=policy.id,
                attempt=grant.attempt,
                temperature=job.temperature,
                seconds=grant.seconds,
                prompts=prompts,
                turns=turns,
            )
        )
        self._number += 1
        slots = [(turn.member, turn.index) for turn in grant.turns]
        assignment = Assignment(signed.id, job.name, slots, ask.engine, ask.precision)
        self._ledger.add_lease(signed, assignment, [turn.parent for turn in grant.turns if turn.parent])
        in_full = [self._waiters[turn].prompt for turn in grant.turns]
        self._open(OpenLease(signed, grant, policy, terms.message, in_full, self.standings.of(grant.node).on_probation))
        return signed

    def _record(self, lease: Cid, node: PeerId, result: Cid | None, finding: Finding) -> None:
        accepted = finding.outcome is Outcome.ACCEPTED
        verdict = self._signer.sign(
            Verdict(
                lease=lease,
                node=node,
                result=result,
                outcome=finding.outcome,
                reason=finding.reason[:MAX_TEXT_CHARACTERS],
                checks=finding.checks,
                margins=content_id(finding.margins) if finding.margins else None,
                credit=sum(len(replay.margins) for replay in finding.replays) if accepted else 0,
            )
        )
        self._ledger.add_verdict(verdict, finding.margins)
        self.owed_receipts.add(node)


def _verified(lease: OpenLease, index: int, finding: Finding) -> VerifiedTurn:
    assert lease.result
    tokens = unpack_tokens(lease.result.message.turns[index].tokens)
    logprobs = finding.replays[index].logprobs
    return VerifiedTurn(tokens, logprobs, lease.signed.id, index, lease.grant.node, lease.policy.message.step)
