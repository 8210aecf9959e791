"""`tpu-nb`: its arguments, and how it ends. `commands.py` does the work, and is imported only once there is some."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import NoReturn

from tpu_nb.errors import TpuError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def main() -> NoReturn:
    try:
        arguments = _arguments(sys.argv[1:])
        from tpu_nb._api import commands

        status = commands.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`. Python would complain again as it flushes at its exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupt}".rstrip(" "), file=sys.stderr)
        status = 128 + signal.SIGINT
    except (TpuError, OSError) as error:
        print(f"tpu-nb: {' '.join(str(error).split())}", file=sys.stderr)
        status = 1
    sys.exit(status)


def _arguments(words: list[str]) -> argparse.Namespace:
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = (parser := _parser()).parse_known_args(words[:end])
    arguments.rest, is_submit = words[end + 1 :], arguments.command == "submit"
    if unknown:
        advice = ". Write a command, or a script's own arguments, after --" if is_submit else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{advice}")
    if not arguments.command:
        parser.print_help()
        parser.exit(2)
    if arguments.rest and not is_submit:
        parser.error("only submit takes words after --")
    if is_submit and not (arguments.file or arguments.rest):
        parser.error("there is nothing to run. Name a script or a notebook, or write a command after --")
    for name in (it for it in arguments.input if "=" not in it) if is_submit else ():
        parser.error(f"--input {name} has no value. Write --input {name}=VALUE")
    if arguments.command == "cancel" and bool(arguments.names) == arguments.all:
        parser.error("name the jobs or sweeps to cancel, or give --all for all of yours")
    return arguments


def _parser() -> argparse.ArgumentParser:
    # They can stand before the command or after it, so neither place may have a default.
    where = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    where.add_argument(
        "--cluster",
        metavar="TARGET",
        help="as for tpu_nb.connect, such as kube://CONTEXT; by default $TPU_NB_CLUSTER, or else local",
    )
    where.add_argument("--namespace", metavar="NAME", help="by default the context's, or default")
    parser = _Parser(
        prog="tpu-nb", description="Submit, watch and cancel TPU jobs.", parents=[where], allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, *, has_json: bool = True, **options: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=purpose, description=purpose, parents=[where], allow_abbrev=False)
        own.usage, own.epilog = options.get("usage"), options.get("epilog")
        if has_json:
            own.add_argument("--json", action="store_true", help="print JSON, for a script")
        return own

    command("jobs", "list the jobs, with those that have ended lately")
    command("slices", "list the slices, and who holds each")

    logs = command("logs", "print what a job's hosts have printed")
    logs.add_argument("name", metavar="NAME")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    logs.add_argument("--host", type=int, metavar="N", help="only this host's lines")
    logs.add_argument("--grep", metavar="REGEX", help="only the lines in which this is found")

    submit = command(
        "submit",
        "run a script, a notebook or a command as a detached job, and print its name",
        usage="%(prog)s [options] FILE [-- ARGS]\n       %(prog)s [options] -- COMMAND",
        epilog="The current folder is sent along, as a notebook's is.",
    )
    submit.add_argument("file", metavar="FILE", nargs="?", help="a .py or an .ipynb file")
    submit.add_argument("--shape", metavar="S", help="such as v5e-16; by default, the only one that the cluster has")
    submit.add_argument("--slices", type=int, default=1, metavar="N", help="more than one makes a Multislice")
    submit.add_argument("--name", metavar="N")
    submit.add_argument("--wait", action="store_true", help="wait for its end, and exit with 1 unless it succeeds")
    submit.add_argument("--retries", type=int, default=0, metavar="R", help="how often to start again if it fails")
    for flag, kind, purpose in [
        ("--input", "NAME=VALUE", "a variable to set first, such as a notebook's parameter"),
        ("--env", "NAME[=VALUE]", "an environment variable; with no value, the one that it has here"),
        ("--pip", "PACKAGE", "a package to install, or a requirements file or pyproject.toml"),
        ("--include", "PATTERN", "files to send though they are ignored"),
    ]:
        submit.add_argument(flag, metavar=kind, action="append", default=[], help=f"{purpose}; it can be repeated")
    for option in ("storage", "capacity", "image", "queue", "service-account"):
        submit.add_argument(f"--{option}", metavar="TEXT", help="as for cluster.slice")
    submit.add_argument("--time-limit", type=float, metavar="SECONDS", help="of running, after which it is ended")

    cancel = command("cancel", "end jobs or sweeps, and free their slices", has_json=False)
    cancel.add_argument("names", metavar="NAME", nargs="*")
    cancel.add_argument("--all", "--mine", action="store_true", help="all of mine, live jobs too")

    command("services", "list the services")
    delete = command("delete", "delete services, and free their slices", has_json=False)
    delete.add_argument("names", metavar="NAME", nargs="+")

    command("check", "say what the cluster or the account lacks; exit with 1 if no job can run")

    usage = command("usage", "give the chip-hours, cost and goodput of jobs or sweeps; by default, of all")
    usage.add_argument("names", metavar="NAME", nargs="*")
    usage.add_argument("--price", type=float, metavar="DOLLARS", help="of a chip-hour, in place of the list price")
    return parser
