"""The command line. Each command imports what it needs only when it runs, so that --help is instant."""

import argparse
import os
import pkgutil
import sqlite3
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from commonweight.errors import CommonweightError, UsageError
from commonweight.runtime.terminal import printable, set_up_process

_HOMES = Path("~/.commonweight")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}; see `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="commonweight", description="Train language models by RL on a swarm of untrusted machines.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    demo = _command(commands, "demo", "demo:demo", "train a small model on a swarm on this machine", reports=True)
    demo.add_argument("--dir", type=_path, metavar="RUN", help="the run's folder (default: a new one under runs/)")
    demo.add_argument("--seed", type=_at_least(0), default=0, help="decides the problems and their order")

    check = _command(commands, "check", "check:check", "try a config without starting a run", reports=True)
    check.add_argument("--tasks", action="store_true", help="only print each row as it is read, and load no model")
    run = _command(commands, "run", "serving:run", "launch a run, or resume it")
    for configured in (check, run):
        configured.add_argument("config", type=_path, metavar="CONFIG", help="a run.toml")
        configured.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    run.add_argument("--dir", type=_path, required=True, metavar="RUN", help="the run's folder")
    run.add_argument("--local-nodes", type=_at_least(0, 256), default=0, metavar="N", help="also start N nodes here")

    node = _command(commands, "node", "serving:node", "lend this machine to a run")
    node.add_argument("invite", metavar="INVITE")
    _home_option(node, "node")
    node.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N (default: auto)")
    node.add_argument("--threads", type=_at_least(1, 1024), metavar="N", help="CPU threads for the engine")

    bootstrap = _command(commands, "bootstrap", "serving:bootstrap", "serve as an entry peer and relay")
    _home_option(bootstrap, "bootstrap")
    bootstrap.add_argument("--listen", action="append", metavar="ADDR", help="default: /ip4/127.0.0.1/tcp/0")
    bootstrap.add_argument(
        "--announce", action="append", default=[], metavar="ADDR", help="the address that others dial"
    )

    status = _command(commands, "status", "status:status", "where a run or a node stands", reports=True)
    status.add_argument("folder", type=_path, metavar="RUN_OR_HOME")

    peers = commands.add_parser("peers", help="who takes part").add_subparsers(metavar="COMMAND", required=True)
    members = _command(peers, "list", "peers:list_all", "every node, with its standing", reports=True)
    members.add_argument("run", type=_path, metavar="RUN")
    for name, summary in (("ban", "shut a node out"), ("unban", "lift a ban"), ("allow", "admit a node by name")):
        decision = _command(peers, name, f"peers:{name}", summary)
        decision.add_argument("run", type=_path, metavar="RUN")
        decision.add_argument("peer", metavar="PEER", help="the node's id")

    proof = commands.add_parser("proof", help="results and their verdicts").add_subparsers(
        metavar="COMMAND", required=True
    )
    listing = _command(proof, "list", "proofs:list_all", "every result, with its verdict", reports=True)
    listing.add_argument("run", type=_path, metavar="RUN")
    show = _command(proof, "show", "proofs:show", "one result, token by token", reports=True)
    show.add_argument("run", type=_path, metavar="RUN")
    show.add_argument("id", metavar="ID", help="a result's id, or its start")
    write = _command(proof, "export", "proofs:export", "write one result's proof as a file that anyone can verify")
    write.add_argument("run", type=_path, metavar="RUN")
    write.add_argument("id", metavar="ID", help="a result's id, or its start")
    write.add_argument("file", type=_path, metavar="FILE")
    verify = _command(proof, "verify", "verify:verify", "replay the result in a proof file", reports=True)
    verify.add_argument("file", type=_path, metavar="FILE")
    verify.add_argument("--weights", required=True, metavar="RUN_OR_HOME_OR_INVITE", help="where to get the policy")

    audit = _command(commands, "audit", "audit:audit", "check a run's whole ledger", reports=True)
    audit.add_argument("run", type=_path, metavar="RUN")
    audit.add_argument("--replay", type=_at_least(0), default=0, metavar="N", help="also replay N random results")
    audit.add_argument("--invite", metavar="INVITE", help="hold the ledger to this invite's root key")
    audit.add_argument("--export", type=_path, metavar="FOLDER", help="write a copy that is safe to share")

    export = _command(commands, "export", "export:export", "write the model as a folder that transformers loads")
    export.add_argument("run", type=_path, metavar="RUN")
    export.add_argument("folder", type=_path, metavar="FOLDER")
    export.add_argument("--step", type=_at_least(0), metavar="N", help="default: the latest")
    return parser


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    def dispatch() -> None:
        options = build_parser().parse_args(arguments)
        pkgutil.resolve_name(f"commonweight.cli.{options.handler}")(options)

    exit_after(dispatch)


def exit_after(command: Callable[[], object]) -> NoReturn:
    """Run a command, and turn what it raises into a sentence and an exit status."""
    set_up_process()
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (CommonweightError, OSError, sqlite3.DatabaseError) as error:
        cause = f"The database can't be used: {error}." if isinstance(error, sqlite3.Error) else str(error)
        print(f"error: {printable(cause)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    sys.exit(0)


def _command(
    commands: "argparse._SubParsersAction[_Parser]", name: str, handler: str, summary: str, reports: bool = False
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(handler=handler)
    if reports:
        parser.add_argument("--json", action="store_true", help="print one line of JSON")
    return parser


def _home_option(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("--home", type=_path, default=str(_HOMES / name), metavar="FOLDER", help="default: %(default)s")


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _at_least(least: int, most: int = 1_000_000_000) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text[:20]) <= most:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}, not {text!r}")
        return int(text)

    return whole_number
