"""What runs inside a sandbox, where only this package and the standard library can be imported."""

import json
import os
import resource
import sys
from collections.abc import Callable

READY = b"\0ready\0"


def start(main: Callable[..., int]) -> None:
    cpu_seconds, memory_mb, pipes, arguments = json.load(sys.stdin)
    _limit(resource.RLIMIT_AS, memory_mb * 10**6)
    _limit(resource.RLIMIT_CPU, cpu_seconds, grace=1)  # SIGXCPU names the cause; SIGKILL follows if it is ignored
    _limit(resource.RLIMIT_NOFILE, 64)  # pipes and sockets hold memory that no other limit counts
    _limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also keeps a crash from the machine's crash reporter
    os.write(1, READY)
    os._exit(main(*pipes, **arguments))


def _limit(kind: int, value: int, grace: int = 0) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling == resource.RLIM_INFINITY:
        ceiling = value + grace
    resource.setrlimit(kind, (min(value, ceiling), min(value + grace, ceiling)))
