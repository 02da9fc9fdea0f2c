"""`proof list` and `proof show`."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from itertools import zip_longest

from commonweight.cli.output import print_json, print_table
from commonweight.coordinator.folder import RunFolder
from commonweight.environments.chat import Chat
from commonweight.ledger.reader import read_ledger
from commonweight.runtime.terminal import printable
from commonweight.verification.proofs import Proof, ProvenTurn, find_proof, list_proofs

SHORT_ID_CHARACTERS = 18

Decode = Callable[[Sequence[int]], str]


def list_all(options: Namespace) -> None:
    with read_ledger(options.run) as ledger:
        proofs = list(list_proofs(ledger))
    if options.json:
        print_json(proofs)
    else:
        rows = [(proof.id[:SHORT_ID_CHARACTERS], proof.node, proof.outcome, proof.reason) for proof in proofs]
        print_table([("result", "node", "outcome", "why"), *rows])


def show(options: Namespace) -> None:
    with read_ledger(options.run) as ledger:
        proof = find_proof(ledger, options.id)
    if options.json:
        print_json(proof)
    else:
        _print_proof(proof, Chat.load(RunFolder(options.run).tokenizer).decode)


def _print_proof(proof: Proof, decode: Decode) -> None:
    print_table(
        [
            ("result", proof.id),
            ("node", proof.node),
            ("policy", f"{proof.policy} (step {proof.step}, temperature {proof.temperature:g})"),
            ("verdict", f"{proof.outcome}: {proof.reason}"),
            ("credit", f"{proof.credit} tokens"),
        ]
    )
    if proof.checks:
        print()
        checks = [(c.name, f"{c.value:.4g}", f"{c.threshold:.4g}", "ok" if c.passed else "over") for c in proof.checks]
        print_table([("check", "value", "threshold", ""), *checks])
    print("\nTokens are parted by |. «token margin» marks one that the seed and policy did not give, and by how far.")
    shown_prompt = None
    for number, turn in enumerate(proof.turns, 1):
        if turn.prompt != shown_prompt:
            shown_prompt = turn.prompt
            print(f"\nprompt: {printable(decode(turn.prompt))}")
        print(f"turn {number} ({turn.finish_reason}): {_marked(turn, proof.margin_threshold, decode)}")


def _marked(turn: ProvenTurn, threshold: float, decode: Decode) -> str:
    pieces = []
    for token, margin in zip_longest(turn.tokens, turn.margins, fillvalue=0):
        # The model's own text must not be able to pass for a mark.
        text = printable(decode([int(token)]) or f"<{token}>").replace("«", "\\xab").replace("»", "\\xbb")
        pieces.append(f"«{text} {margin:.3g}»" if margin > threshold else text)
    return "|".join(pieces)
