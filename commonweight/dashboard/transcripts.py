"""An episode or a result as text, with each token's margin. A long one is read a few turns at a time."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import asdict, replace

from commonweight.dashboard.browsing import find_group
from commonweight.dashboard.text import Vocabulary
from commonweight.ledger.reader import LedgerReader
from commonweight.ledger.records import ScoredEpisode
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Count
from commonweight.verification.proofs import Proof, ProvenTurn, find_proof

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
    """`given` is the part of its prompt that the page has not shown yet. `pieces` are (text, margin)."""

    given: str
    pieces: list[tuple[str, float]]
    tokens: int
    finish_reason: str
    replayed: bool
    threshold: float
    result: Cid
    node: PeerId
    step: int


class Transcript(Struct, frozen=True):
    """`turns` are those from `first` on, of `count` in all."""

    turns: list[ShownTurn]
    first: int
    count: int


def result_page(ledger: LedgerReader, vocabulary: Vocabulary, name: ResultName) -> dict[str, object] | None:
    if not any(ledger.results(name.id)):
        return None
    proof = find_proof(ledger, name.id)
    turns = list(_shown(((proof, turn) for turn in proof.turns[name.turn :]), vocabulary, one_episode=False))
    return asdict(replace(proof, turns=[])) | {"transcript": Transcript(turns, name.turn, len(proof.turns))}


def episode_page(ledger: LedgerReader, vocabulary: Vocabulary, name: EpisodeName) -> dict[str, object] | None:
    group = find_group(ledger, name.group)
    if group is None or name.member >= len(group.episodes):
        return None
    episode = group.episodes[name.member]
    turns = list(_shown(_proven(ledger, episode, name.turn), vocabulary, one_episode=True))
    ((step,),) = ledger.rows("SELECT max(step) FROM leases WHERE id = ?", episode.turns[-1][0] if episode.turns else "")
    return asdict(replace(episode, turns=[])) | {
        "member": name.member,
        "task": group.task,
        "place": group.place,
        "budget": group.budget,
        "fate": group.fate,
        "step": step,
        "rewards": [each.reward for each in group.episodes],
        "transcript": Transcript(turns, name.turn, len(episode.turns)),
    }


def _proven(ledger: LedgerReader, episode: ScoredEpisode, first: int) -> Iterator[tuple[Proof, ProvenTurn]]:
    for lease, index in episode.turns[first:]:
        ((result,),) = ledger.rows("SELECT result FROM leases WHERE id = ?", lease)
        proof = find_proof(ledger, result)
        yield proof, proof.turns[index]


def _shown(turns: Iterable[tuple[Proof, ProvenTurn]], vocabulary: Vocabulary, one_episode: bool) -> Iterator[ShownTurn]:
    """An episode's turns each extend the one before. A result's are of several episodes, and often share a prompt."""
    seen: list[int] = []
    tokens = 0
    for number, (proof, turn) in enumerate(turns, 1):
        given = turn.prompt[len(seen) :] if one_episode or turn.prompt == seen else turn.prompt
        seen = turn.prompt + turn.tokens if one_episode else turn.prompt
        yield ShownTurn(
            given=vocabulary.decode(given),
            pieces=[(text, max(turn.margins[span], default=0)) for text, span in vocabulary.pieces(turn.tokens)],
            tokens=len(turn.tokens),
            finish_reason=turn.finish_reason,
            replayed=bool(turn.margins),
            threshold=proof.margin_threshold,
            result=proof.id,
            node=proof.node,
            step=proof.step,
        )
        tokens += len(given) + len(turn.tokens)
        if number == PAGE_TURNS or tokens >= PAGE_TOKENS:
            return
