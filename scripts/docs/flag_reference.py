"""Print the manual's tables of commands and flags, from the parser itself."""

import argparse

from scripts.common.doc_sections import ROOT, section
from tvm_vx.cli.arguments import parser

PAGE = ROOT / "docs" / "command-line.md"


def _row(action: argparse.Action) -> str:
    value = "\\|".join(map(str, action.choices)) if action.choices else action.metavar or action.dest.upper()
    written = " ".join(filter(None, [", ".join(action.option_strings), "" if action.nargs == 0 else str(value)]))
    return f"| `{written}` | {(action.help or '') % vars(action)} |"


def tables() -> str:
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    parts = []
    for name, command in commands.choices.items():
        rows = [_row(action) for action in command._actions if action.dest not in ("help", "verbose")]
        parts.append("\n".join([f"## vxc {name}", "", command.description, "", "| Flag | Means |", "|---|---|", *rows]))
    return "\n\n".join(parts)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--write", action="store_true", help="update docs/command-line.md")
    with section(PAGE, "flags", arguments.parse_args().write):
        print(tables())


if __name__ == "__main__":
    main()
