"""The commands that add another of the operator's machines to a run: `verifier` and `trainer`."""

from argparse import Namespace

from commonweight.errors import UsageError
from commonweight.node.verifier import verify_for
from commonweight.protocol.invite import Invite
from commonweight.runtime.processes import run_until_stopped
from commonweight.trainer.cluster import Cluster, is_meeting
from commonweight.trainer.launch import lend_ranks


def verifier(options: Namespace) -> None:
    invite = Invite.parse(options.invite)
    run_until_stopped(lambda _: verify_for(invite, options.home, options.device, options.threads))


def trainer(options: Namespace) -> None:
    if not is_meeting(options.meeting):
        raise UsageError(f"{options.meeting!r} is not a HOST:PORT; give the run's `devices.trainer_meeting`.")
    if options.machine > options.of:
        raise UsageError(f"There is no machine {options.machine} of {options.of}; number them from 2 to {options.of}.")
    cluster = Cluster(options.of, options.meeting)
    run_until_stopped(lambda _: lend_ranks(options.devices, cluster, options.machine - 1))
