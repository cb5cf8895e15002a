# PYTHON_ARGCOMPLETE_OK
"""The entry point. A command is a module with a docstring, `configure` and `main`."""

import argparse
import errno
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from engine import plugins
from engine.cli.terminal import say
from engine.errors import EngineError, InputError

_SECONDS_FOR_A_THREAD = 2.0
_DESCRIPTION = "Evaluate language models: API judges, local models and container tests."
_EPILOG = """\
Examples:
  engine init --guides tour && engine run tour/engine.toml
  engine run rewardbench-gen --model openai/gpt-6-sol --dataset pairs.jsonl

Exit status: 0 complete; 1 a gate did not pass; 2 bad arguments or input;
3 incomplete, so repeat the command; 130 or 143 interrupted."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30)
        super().__init__(formatter_class=layout, allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def command() -> NoReturn:
    _buffer_by_line()
    status = main()
    try:
        print(end="", flush=True)
    except OSError:  # `main` has dealt with it, and Python would try again and exit with 120
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    threads = sys.modules.get("engine.threads")  # importing it would slow `--help`
    if threads and not threads.wait_for_abandoned(_SECONDS_FOR_A_THREAD):
        # Python would wait for it: in a call to a cluster that is gone, say, or in a user's rule.
        os._exit(status)
    sys.exit(status)


def _buffer_by_line() -> None:
    """Under PYTHONUNBUFFERED, `print` drops the rest of a write that a signal has cut short."""
    if isinstance(raw := getattr(out := sys.stdout, "buffer", None), io.RawIOBase):
        buffer = io.BufferedWriter(raw)
        sys.stdout = io.TextIOWrapper(buffer, out.encoding, out.errors, line_buffering=True)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(words)
        print(end="", flush=True)
    except EngineError as error:
        say(f"engine: {error}")
        return 2 if isinstance(error, InputError) else 3
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `engine show RUN | head`
        return 128 + signal.SIGPIPE
    except OSError as error:  # a path that the user gave
        say(f"engine: {error.filename}: {error.strerror}" if error.filename else f"engine: {error}")
        return 3 if error.errno in (errno.ENOSPC, errno.EDQUOT) else 2
    return status


def _dispatch(words: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(build_parser(os.environ.get("COMP_LINE", "").split()[1:]))
    parser = build_parser(words)
    arguments, unknown = parser.parse_known_args(words)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return 2
    if unknown:
        raise _unknown_word(unknown[0], arguments.parser)
    status: int = plugins.load("commands", arguments.command).main(arguments)
    return status


def build_parser(words: list[str]) -> Parser:
    """Only the command that was typed is imported in full."""
    parser = Parser(prog="engine", description=_DESCRIPTION, epilog=_EPILOG)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", parser_class=Parser)
    names = plugins.names("commands")
    typed = words[0] if words and words[0] in names else None
    for name in [typed] if typed else sorted(names, key=lambda name: (name != "run", name)):
        command = plugins.load("commands", name)
        summary = command.__doc__.partition("\n")[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__)
        subparser.set_defaults(parser=subparser)
        if typed:
            command.configure(subparser, words[1:])
    return parser


def _unknown_word(word: str, parser: argparse.ArgumentParser) -> InputError:
    from difflib import get_close_matches

    flag = word.partition("=")[0]
    listed = set(re.findall(r"--[\w-]+", parser.format_help())) - {flag}
    close = get_close_matches(flag, listed, n=1, cutoff=0.7)
    otherwise = parser.get_default("advice") or f"see `{parser.prog} --help`"
    advice = f"did you mean {close[0]}?" if close else otherwise
    return InputError(f"unexpected argument {flag}; {advice}")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("async-eval-engine"))
        parser.exit()
