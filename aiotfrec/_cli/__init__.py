"""The `aiotfrec` command.

Each command is a thin layer over a job from `_dataset`, or over a stream. It raises the library's own
errors, and `_run` turns those into one line on stderr and an exit status.
"""

import logging
import os
import signal
import sys
from typing import NoReturn

import click

from .. import __version__
from .._errors import DataLossError, DecodeError, logger
from .._shown import redacted
from .._storage.urls import public
from .bench import bench
from .convert import convert
from .head import head
from .index import count, index
from .inspect import inspect
from .output import DAMAGED, WRONG_CALL, complain
from .verify import repair, verify


@click.group(
    commands=[inspect, head, count, verify, repair, convert, index, bench],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="aiotfrec", message="%(prog)s %(version)s")
def cli() -> None:
    """Look into, check, repair and convert TFRecord files.

    FILES are paths, globs, folders, name@N or URLs. The exit status is 0 when all is well,
    1 for damaged data, and 2 for a wrong call or missing input.
    """


class _Warnings(logging.Handler):
    """Prints the library's warnings as the command's own."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(record.getMessage(), "warning")


def main() -> NoReturn:
    logger.addHandler(_Warnings(logging.WARNING))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that cleaning up runs.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: list[str]) -> int:
    try:
        try:
            with cli.make_context("aiotfrec", list(arguments) or ["--help"]) as context:
                return int(cli.invoke(context) or 0)
        except click.exceptions.Exit as done:
            return done.exit_code if arguments else WRONG_CALL
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has all that it wants, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE if arguments[:1] in (["verify"], ["repair"]) else 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except click.UsageError as error:
        name = error.ctx.command_path if error.ctx else "aiotfrec"
        complain(f"{redacted(error.format_message())} See `{name} --help`.")  # click quotes a wrong value.
        return WRONG_CALL
    except (DataLossError, DecodeError) as error:
        complain(str(error))
        return DAMAGED
    except (OSError, ValueError, ImportError) as error:
        named = isinstance(error, OSError) and error.filename
        complain(f"{public(str(error.filename))}: {error.strerror}" if named else str(error))  # type: ignore[union-attr]
        return WRONG_CALL
