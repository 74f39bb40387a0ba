"""The `knn-xp` command: arguments and files in, tables and plots out."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from knn_xp.cli.arguments import parse_arguments

_EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, MemoryError, ImportError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Under `python -X dev`, errors keep tracebacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    args = parse_arguments(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_diagnostic(f"warning: {message}")
            # Each command is a module, so that none waits for another's libraries.
            command = importlib.import_module(f"{__name__}.{args.command.replace('-', '_')}")
            return command.run(args)
    except KeyboardInterrupt:
        checkpoint = getattr(args, "checkpoint", None)
        advice = f"; run it again to go on from {checkpoint}" if checkpoint else ""
        _print_diagnostic(f"interrupted{advice}.")
        return 130
    except BrokenPipeError:  # as after `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        has_message = isinstance(error, _EXPECTED_ERRORS) and str(error)
        _print_diagnostic(f"error: {error if has_message else repr(error)}")
        return 1


def _print_diagnostic(message: str) -> None:
    print("knn-xp:", *message.splitlines(), file=sys.stderr)
