"""Commands for anyone who checks a run."""

from commonweight.cli.parser.options import Commands, at_least, command, command_group, path, run_command


def add_commands(commands: Commands) -> None:
    proof = command_group(commands, "proof", "results and their verdicts")
    run_command(proof, "list", "proofs:list_all", "every result, with its verdict", reports=True)
    show = run_command(proof, "show", "proofs:show", "a result, or its whole episode, token by token", reports=True)
    show.add_argument("id", metavar="ID", help="a result's id, or its start; ID:N for the episode of its N-th turn")
    write = run_command(proof, "export", "proofs:export", "write one result's proof as a file that anyone can verify")
    write.add_argument("id", metavar="ID", help="a result's id, or its start")
    write.add_argument("file", type=path, metavar="FILE")
    verify = command(proof, "verify", "verify:verify", "replay the result in a proof file", reports=True)
    verify.add_argument("file", type=path, metavar="FILE")
    verify.add_argument("--weights", required=True, metavar="RUN_OR_HOME_OR_INVITE", help="where to get the policy")

    audit = run_command(commands, "audit", "audit:audit", "check a run's whole ledger", reports=True)
    audit.add_argument("--replay", type=at_least(0), default=0, metavar="N", help="also replay N random results")
    audit.add_argument("--invite", metavar="INVITE", help="hold the ledger to this invite's root key")
    audit.add_argument("--export", type=path, metavar="FOLDER", help="write a copy that is safe to share")
