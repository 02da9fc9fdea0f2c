"""An episode or a result as text, with each token's margin. A long one is read a few turns at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct
from msgspec.structs import asdict

from commonweight.dashboard.browsing import find_group, trained_step
from commonweight.dashboard.text import Decode, pieces
from commonweight.ledger.reader import LedgerReader
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Count
from commonweight.verification.proofs.explain import EpisodeTurn, Proof, episode_turns, find_proof

PAGE_TURNS = 32
PAGE_TOKENS = 20_000


class EpisodeName(Struct, frozen=True):
    group: Count
    member: Count
    turn: Count = 0


class ResultName(Struct, frozen=True):
    id: Cid
    turn: Count = 0


class ShownTurn(Struct, frozen=True):
    """`pieces` are (text, margin). A margin is None if the result was not replayed."""

    given: str
    pieces: list[tuple[str, float | None]]
    tokens: int
    finish_reason: str
    threshold: float
    result: Cid
    node: PeerId
    step: int
    reward: float | None


def result_page(ledger: LedgerReader, decode: Decode, name: ResultName) -> dict[str, object] | None:
    if not any(ledger.results(name.id)):
        return None
    proof = find_proof(ledger, name.id, with_episode=False)
    turns = list(_shown(_result_turns(proof, name.turn), decode))
    return asdict(proof) | {"turns": turns, "first_turn": name.turn, "turn_count": len(proof.turns)}


def episode_page(ledger: LedgerReader, decode: Decode, name: EpisodeName) -> dict[str, object] | None:
    group = find_group(ledger, name.group)
    if group is None or name.member >= len(group.episodes):
        return None
    episode = group.episodes[name.member]
    return asdict(episode) | {
        "turns": list(_shown(islice(episode_turns(ledger, episode), name.turn, None), decode)),
        "first_turn": name.turn,
        "turn_count": len(episode.turns),
        "member": name.member,
        "task": group.task,
        "place": group.place,
        "budget": group.budget,
        "fate": group.fate,
        "step": trained_step(ledger, episode),
        "rewards": [each.reward for each in group.episodes],
    }


def _result_turns(proof: Proof, first: int) -> Iterator[EpisodeTurn]:
    """They are of several episodes. A prompt that they share is given once."""
    prompt = None
    for turn in proof.turns[first:]:
        yield EpisodeTurn(
            result=proof.id,
            node=proof.node,
            step=proof.step,
            given=[] if turn.prompt == prompt else (prompt := turn.prompt),
            tokens=turn.tokens,
            margins=turn.margins,
            margin_threshold=proof.margin_threshold,
            finish_reason=turn.finish_reason,
            reward=None,
        )


def _shown(turns: Iterable[EpisodeTurn], decode: Decode) -> Iterator[ShownTurn]:
    tokens = 0
    for turn in islice(turns, PAGE_TURNS):
        yield ShownTurn(
            given=decode(turn.given),
            pieces=[(text, max(turn.margins[span], default=None)) for text, span in pieces(turn.tokens, decode)],
            tokens=len(turn.tokens),
            finish_reason=turn.finish_reason,
            threshold=turn.margin_threshold,
            result=turn.result,
            node=turn.node,
            step=turn.step,
            reward=turn.reward,
        )
        tokens += len(turn.given) + len(turn.tokens)
        if tokens >= PAGE_TOKENS:
            return
