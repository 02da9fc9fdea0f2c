"""The real orchestrator and ledger around the model that costs nothing."""

import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from benchmarks.simulation import model
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.folder import RunIdentity, Signer
from commonweight.coordinator.orchestrator import Orchestrator
from commonweight.coordinator.preparation import Parts
from commonweight.coordinator.terms import terms_for
from commonweight.environments.config import SamplingConfig
from commonweight.environments.curriculum import Curriculum
from commonweight.ledger.records import Launch, Opening
from commonweight.ledger.writer import Ledger
from commonweight.protocol.envelope import sign
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import run_id
from commonweight.protocol.messages import Delegation
from commonweight.trainer.config import TrainConfig
from commonweight.weights.store import Store

GROUP_SIZE = 8


@dataclass(frozen=True)
class Coordinator:
    orchestrator: Orchestrator
    identity: RunIdentity
    ledger: Ledger
    trainer: model.Trainer


def seeded_identity(rng: random.Random) -> Identity:
    return Identity(Ed25519PrivateKey.from_private_bytes(rng.randbytes(32)))


@contextmanager
def coordinator(
    folder: Path, rng: random.Random, groups_per_step: int, step_s: float, replayed_per_second: float
) -> Iterator[Coordinator]:
    config = RunConfig(
        model="none",
        steps=1_000_000,
        environment=[model.Environment.config],
        sampling=SamplingConfig(group_size=GROUP_SIZE, max_tokens=model.MAX_TOKENS),
        train=TrainConfig(groups_per_step=groups_per_step),
    )
    root, nonce = seeded_identity(rng), rng.randbytes(16)
    signer = Signer(seeded_identity(rng), run_id(root.public_key, nonce), rng.randbytes(32))
    delegation = sign(root, signer.run, Delegation(0, signer.identity.peer_id))
    identity = RunIdentity(root.public_key, nonce, signer, delegation)
    trainer, curriculum = model.Trainer(step_s), Curriculum([model.Environment()], None, seed=0)
    parts = Parts(None, curriculum, None, [], trainer, [model.Verifier(replayed_per_second)])
    Store(folder).create()
    with closing(Ledger(folder)) as ledger:
        opening = Opening(root.public_key, nonce, config.steps)
        ledger.add_launch(opening, Launch("", {}, salt=""), delegation, terms_for(config, signer, None))
        yield Coordinator(Orchestrator(config, parts, identity, folder, ledger), identity, ledger, trainer)
