"""Takes libFuzzer's options, such as -max_total_time=600, or the file of a finding to run it again."""

import sys
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["commonweight", "multiaddr"]):
    from fuzz.mutation import mutate_value
    from fuzz.targets import check_input, seed_inputs

FOLDER = Path("build/fuzz")
DEFAULTS = ["-max_len=16384", "-len_control=0", "-timeout=20", "-rss_limit_mb=1024", f"-artifact_prefix={FOLDER}/"]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Keeps the first byte, which picks the target."""
    random = Random(seed)

    def mutate_bytes(part: bytes) -> bytes:
        return atheris.Mutate(part, len(part) + 64)

    rest = mutate_value(data[1:], random, mutate_bytes) if random.random() < 0.7 else mutate_bytes(data[1:])
    return (data[:1] + rest)[:max_size]


def main() -> None:
    corpus = FOLDER / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seed_inputs()):
        (corpus / f"seed-{number}").write_bytes(seed)
    program, *arguments = sys.argv
    inputs = [] if any(not argument.startswith("-") for argument in arguments) else [str(corpus)]
    atheris.Setup([program, *DEFAULTS, *arguments, *inputs], check_input, custom_mutator=mutate)
    atheris.Fuzz()


main()
