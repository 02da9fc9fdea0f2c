"""Commands for those who lend a machine."""

from commonweight.cli.parser.options import Commands, at_least, command, home_option


def add_commands(commands: Commands) -> None:
    node = command(commands, "node", "serving:node", "lend this machine to a run")
    node.add_argument("invite", metavar="INVITE")
    home_option(node, "node")
    node.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N (default: auto)")
    node.add_argument("--threads", type=at_least(1, 1024), metavar="N", help="CPU threads for the engine")
    node.add_argument("--listen", action="append", default=[], metavar="ADDR", help="accept other nodes' calls here")
    node.add_argument("--announce", action="append", default=[], metavar="ADDR", help="the address that others dial")

    bootstrap = command(commands, "bootstrap", "serving:bootstrap", "serve as an entry peer and relay")
    home_option(bootstrap, "bootstrap")
    bootstrap.add_argument("--listen", action="append", metavar="ADDR", help="default: /ip4/127.0.0.1/tcp/0")
    bootstrap.add_argument(
        "--announce", action="append", default=[], metavar="ADDR", help="the address that others dial"
    )
