"""`completion`."""

from argparse import Namespace

from argcomplete.shell_integration import shellcode


def completion(_: Namespace) -> None:
    print(shellcode(["commonweight"]))
