"""Tests a node's engine against the coordinator's probe, before the node takes any lease."""

import logging

from commonweight.errors import CommonweightError, DamageError, ProtocolError, UnreachableError
from commonweight.node.client import CoordinatorClient
from commonweight.node.policies import PolicyCache
from commonweight.node.runner import LeaseRunner
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Practice, Probe
from commonweight.protocol.tokens import fingerprint_nats, unpack_tokens
from commonweight.rollout.interface import SampledTurn
from commonweight.runtime.tasks import Change
from commonweight.verification.self_test import self_test
from commonweight.weights.store import Policy

_RETRY_S = 5.0
_REFUSALS_TO_WARN = 5

log = logging.getLogger(__name__)


class SelfTest:
    """Stops a node whose turns would fail verification, before it can be banned. `changed` fires when it has passed."""

    def __init__(
        self, coordinator: CoordinatorClient, policies: PolicyCache, runner: LeaseRunner, *, skip: bool = False
    ) -> None:
        self.passed = skip
        self.changed = Change()
        self._coordinator = coordinator
        self._policies = policies
        self._runner = runner
        self._refused: set[Cid] = set()

    async def run(self) -> None:
        """Try the newest policy until the test can be taken. Raises `CommonweightError` if the engine fails it."""
        while not self.passed:
            await self._policies.changed.wait(_RETRY_S)
            if policy := self._policies.newest:
                try:
                    await self._take(policy)
                except DamageError:
                    continue  # the policy is being fetched again
                except (ProtocolError, UnreachableError) as error:
                    self._note_refusal(policy, error)

    async def _take(self, policy: Policy) -> None:
        with self._policies.pinned([policy.id]):
            probe = await self._coordinator.call(Practice(policy.id), Probe)
            own = await self._runner.sample_probe(probe, policy)
        reference = [
            SampledTurn(unpack_tokens(turn.tokens), fingerprint_nats(turn.fingerprint).tolist())
            for turn in probe.results
        ]
        if fault := self_test(reference, own, self._coordinator.terms.message.thresholds):
            raise CommonweightError(fault)
        log.info("The engine passed its test against the run's terms")
        self.passed = True
        self.changed.notify()

    def _note_refusal(self, policy: Policy, error: CommonweightError) -> None:
        """Count policies and not attempts, as the first is refused many times while the verifier calibrates."""
        if policy.id not in self._refused and len(self._refused) < _REFUSALS_TO_WARN:
            self._refused.add(policy.id)
            if len(self._refused) == _REFUSALS_TO_WARN:
                log.warning("This node may be too slow to keep up with the run's policies. %s", error)
