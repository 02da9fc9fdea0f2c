"""The commands and their flags, by who uses them. Nothing heavy is imported here, so that --help is instant."""

from commonweight.cli.parser import auditing, operating, preparing, volunteering
from commonweight.cli.parser.options import Parser, command


def build_parser() -> Parser:
    parser = Parser(prog="commonweight", description="Train language models by RL on a swarm of untrusted machines.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for role in (preparing, operating, volunteering, auditing):
        role.add_commands(commands)
    command(commands, "completion", "completion:completion", "print the completion script for bash and zsh")
    return parser
