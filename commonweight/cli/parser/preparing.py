"""Commands for before a run, and after it."""

from commonweight.cli.parser.options import Commands, command, config_argument, path


def add_commands(commands: Commands) -> None:
    check = command(commands, "check", "check:check", "try a config without starting a run", reports=True)
    config_argument(check)
    check.add_argument("--tasks", action="store_true", help="only print each row as it is read, and load no model")

    grade = command(commands, "grade", "grade:grade", "score saved answers")
    grade.add_argument(
        "kind", metavar="KIND", help='math, choice, exact, reasoning-gym, code, "file.py:function", or a run.toml'
    )
    grade.add_argument("file", type=path, metavar="FILE", help="data rows, each with a `completion`")
