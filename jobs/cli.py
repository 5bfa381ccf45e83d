"""The `raygpt` command line."""

import argparse
import gc
import io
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
    gc.set_threshold(50_000)  # torch's and Ray's imports would set off hundreds of collections.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(run(sys.argv[1:]))
    except (UserError, OSError) as error:  # The second is a full disk, say, or a store's refusal.
        print(f"raygpt: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("raygpt: interrupted", file=sys.stderr)
        sys.exit(130)


def run(arguments: list[str]) -> int:
    """Returns the exit status."""
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:<12} {command.summary}" for name, command in COMMANDS.items()]
        print(USAGE.format(commands="\n".join(lines)))
        return 0
    from llm import cluster, console

    name, *flags = _as_job(arguments)
    end = flags.index("--") if "--" in flags else len(flags)  # The rest is another command's.
    console.output.quiet = "--json" in flags[:end]
    flags[:end] = [flag for flag in flags[:end] if flag != "--json"]
    command = find_command(name)
    if name != "submit":
        cluster.prepare_environment()
    try:
        result = command.function(command.parse(flags))
    finally:
        cluster.disconnect()
    if console.output.quiet:
        print(json.dumps(result))
    elif result.get("held_out", {}).get("after") is not None:
        console.output.print(_describe(result["held_out"]))
    return int(result.get("exit_status", 0))


def _as_job(arguments: list[str]) -> list[str]:
    """`serve --address URL ...` is `submit --address URL -- serve ...`."""
    if arguments[0] != "serve":
        return arguments
    parser = argparse.ArgumentParser("raygpt serve", add_help=False, allow_abbrev=False)
    parser.add_argument("--address")
    found, rest = parser.parse_known_args(arguments)
    own = ["--json"] * ("--json" in rest)
    return ["submit", *own, "--address", found.address, "--", *rest] if found.address else arguments


def _describe(held_out: dict[str, Any]) -> str:
    return "held-out {measure}: {before:.4f} before, {after:.4f} after".format(**held_out)


if __name__ == "__main__":
    main()
