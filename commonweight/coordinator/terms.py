"""Keeps the terms' thresholds true to the model as it trains, and makes the probes that nodes test themselves on."""

import asyncio
import hashlib
import logging

from msgspec.structs import replace

from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.dispatcher import Dispatcher
from commonweight.coordinator.folder import RunIdentity
from commonweight.coordinator.preparation import Parts
from commonweight.coordinator.publisher import Publisher
from commonweight.environments.curriculum import Curriculum
from commonweight.errors import UsageError
from commonweight.ledger.writer import Ledger
from commonweight.model.config import longest_turn
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Context, Probe, Terms, Turn, TurnResult
from commonweight.protocol.tokens import fingerprint, pack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.runtime.tasks import Change
from commonweight.verification.self_test import PROBE_TOKENS
from commonweight.weights.store import Policy

_CHECK_S = 1.0
_CALIBRATION_TURNS = 8
_DRAWS_PER_TURN = 8  # some prompts may be too long
_PROBE_TURNS = 4

log = logging.getLogger(__name__)


class Calibrator:
    def __init__(
        self,
        config: RunConfig,
        parts: Parts,
        charter: RunIdentity,
        policies: Publisher,
        leases: Dispatcher,
        ledger: Ledger,
        change: Change,
    ) -> None:
        self._config = config
        self._curriculum = parts.curriculum
        self._replayer = parts.replayers[-1]
        self._signer = charter.signer
        self._policies = policies
        self._leases = leases
        self._ledger = ledger
        self._change = change
        self._requests: list[TurnRequest] = []
        self._probes: dict[Cid, Probe] = {}
        self._one_probe_at_a_time = asyncio.Lock()
        self.terms = ledger.last_message(Terms) or charter.terms  # newer than the charter's once a trainer has died
        self.step: int | None = None  # of the last calibration; nothing is leased before the first

    async def run(self) -> None:
        was_paused = False
        while True:
            policy, paused = self._policies.latest, self._leases.standings.paused
            assert policy
            due = self.step is None or policy.message.step >= self.step + self._config.verification.calibrate_every
            if paused and not was_paused:
                log.warning("Most established nodes drift together, so bans are paused; calibrating again.")
            if due or (paused and not was_paused):
                before = self.terms.message.thresholds
                await self._calibrate(policy)
                after = self.terms.message.thresholds
                if paused and (after.mean_margin > before.mean_margin or after.mean_gap > before.mean_gap):
                    self._leases.clear_suspicion()
                self._change.notify()
            was_paused = paused
            await asyncio.sleep(_CHECK_S)

    async def _calibrate(self, policy: Policy) -> None:
        """Leases that are open keep the terms that they name."""
        terms, step = self.terms.message, policy.message.step
        requests = sample_requests(self._curriculum, self._config, longest_turn(policy.message.config), step)
        with self._policies.pinned(policy) as files:
            thresholds = await self._replayer.calibrate(files, requests, terms.precision)
        self._requests, self.step = requests, step
        log.info("Calibrated step %d for %s: margins up to %g are rounding", step, terms.precision, thresholds.margin)
        if thresholds != terms.thresholds:
            self.terms = self._signer.sign(replace(terms, number=terms.number + 1, thresholds=thresholds))
            self._ledger.add_terms(self.terms)

    async def probe(self, cid: Cid) -> Probe | None:
        """Made once for each policy, however many ask. None unless leases may name the policy."""
        async with self._one_probe_at_a_time:
            self._probes = {known: probe for known, probe in self._probes.items() if known in self._policies.leasable}
            if cid not in self._probes and self._requests and (policy := self._policies.leasable.get(cid)):
                self._probes[cid] = await self._make_probe(policy)
            return self._probes.get(cid)

    async def _make_probe(self, policy: Policy) -> Probe:
        requests = [replace(r, max_tokens=min(r.max_tokens, PROBE_TOKENS)) for r in self._requests[:_PROBE_TURNS]]
        with self._policies.pinned(policy) as files:
            sampled = await self._replayer.probe(files, requests)
        return Probe(
            temperature=requests[0].temperature,
            prompts=[Context(None, pack_tokens(request.prompt)) for request in requests],
            turns=[Turn(index, r.seed, r.max_tokens, r.stop) for index, r in enumerate(requests)],
            results=[TurnResult(pack_tokens(turn.tokens), fingerprint(turn.logprobs)) for turn in sampled],
        )


def sample_requests(curriculum: Curriculum, config: RunConfig, context_length: int, step: int) -> list[TurnRequest]:
    """Turns on the run's own prompts, from each environment in turn, and other ones at each step."""
    sampling, count = config.sampling, max(_CALIBRATION_TURNS, len(config.environment))
    requests: list[TurnRequest] = []
    for draw in range(step * count, (step + _DRAWS_PER_TURN) * count):
        prompt = curriculum.task(draw).prompt
        if len(requests) < count and len(prompt) + sampling.max_tokens <= context_length:
            seed = hashlib.sha256(f"calibration {draw}".encode()).digest()
            requests.append(TurnRequest(prompt, seed, sampling.temperature, sampling.max_tokens, []))
    if not requests:
        raise UsageError(
            f"None of {_DRAWS_PER_TURN * count} prompts leaves room for {sampling.max_tokens} tokens in the model's "
            f"context of {context_length}; shorten them, or lower sampling.max_tokens."
        )
    return requests
