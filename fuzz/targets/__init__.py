"""Each target gives bytes to a parser, after adding the signatures, checksums and ids that would hide it from a fuzzer.

A parser must accept its input or raise one of our errors. What it accepts must also survive its first use.
"""

from commonweight.errors import CommonweightError
from fuzz.targets import addresses, messages, patches, proofs

TARGETS = [*addresses.TARGETS, *patches.TARGETS, *proofs.TARGETS, *messages.TARGETS]


def check_input(data: bytes) -> None:
    """The first byte picks a target, and the rest is its input."""
    if data:
        try:
            TARGETS[data[0] % len(TARGETS)].check(data[1:])
        except CommonweightError as error:
            assert len(str(error)) < 6000, "an error repeats its input at length"


def seed_inputs() -> list[bytes]:
    return [bytes([number]) + target.seed for number, target in enumerate(TARGETS)]
