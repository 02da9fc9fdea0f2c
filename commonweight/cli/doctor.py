"""`doctor`: checks that this machine can be a node, and prints what it found."""

from argparse import Namespace

from commonweight.cli.output import print_json, print_table
from commonweight.errors import CommonweightError
from commonweight.node.doctor import Diagnosis, examine
from commonweight.protocol.invite import Invite
from commonweight.runtime.processes import run_until_stopped


def doctor(options: Namespace) -> None:
    invite = None if options.invite is None else Invite.parse(options.invite)
    found: list[Diagnosis] = []

    async def look(_: object) -> None:
        found.extend(await examine(options.home, options.device, invite))

    if not run_until_stopped(look):
        raise KeyboardInterrupt
    if options.json:
        print_json({"checks": found})
    else:
        print_table(("ok" if each.ok else "FAILED", each.check, each.found) for each in found)
    if failed := [each.check for each in found if not each.ok]:
        raise CommonweightError(f"These checks failed: {', '.join(failed)}.")
