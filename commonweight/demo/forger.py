"""The demo's cheat: the volunteer's daemon, correctly signing results in which it has changed some tokens."""

import logging
import sys
from pathlib import Path

from commonweight.errors import CommonweightError
from commonweight.node.daemon import NodeSettings, volunteer
from commonweight.protocol.invite import Invite
from commonweight.runtime.processes import run_until_stopped, stop_with_parent_if_child
from commonweight.runtime.terminal import set_up_process

_ENGINE = "commonweight.demo.forging_engine:ForgingEngine"


def main(invite: str, home: str, engine: str = _ENGINE) -> None:
    set_up_process()
    stop_with_parent_if_child()
    try:
        run_until_stopped(
            lambda _: volunteer(
                Invite.parse(invite), NodeSettings(Path(home), threads=1, engine=engine, test_first=False)
            )
        )
    except CommonweightError as error:
        logging.getLogger("commonweight").info("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
