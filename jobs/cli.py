"""The `raygpt` command line."""

import json
import signal
import sys
from typing import Any, NoReturn

from jobs.commands import COMMANDS, find_command
from llm.errors import UserError

USAGE = """\
raygpt takes raw text to a served, aligned GPT.

usage: raygpt COMMAND [--help] [--json] [FLAGS]

{commands}

To see the whole path in a few minutes: raygpt run quickstart --out runs/quickstart"""


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run(sys.argv[1:])
    except UserError as error:
        print(f"raygpt: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("raygpt: interrupted", file=sys.stderr)
        sys.exit(130)
    sys.exit(0)


def run(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:<12} {command.summary}" for name, command in COMMANDS.items()]
        print(USAGE.format(commands="\n".join(lines)))
        return
    from llm import cluster, console

    command, flags = find_command(arguments[0]), arguments[1:]
    console.output.quiet = as_json = "--json" in flags
    flags = [flag for flag in flags if flag != "--json"]
    cluster.prepare_environment()
    if command.name == "run":  # Flags such as --sft.lr go to its stages.
        from jobs.recipe import mark_overrides

        flags = mark_overrides(flags)
    try:
        result = command.function(command.parse(flags))
    finally:
        cluster.disconnect()
    if as_json:
        print(json.dumps(result))
    elif command.is_stage and result.get("held_out", {}).get("after") is not None:
        console.output.print(_describe(result["held_out"]))


def _describe(held_out: dict[str, Any]) -> str:
    return "held-out {measure}: {before:.4f} before, {after:.4f} after".format(**held_out)


if __name__ == "__main__":
    main()
