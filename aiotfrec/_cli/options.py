"""The arguments that every command takes."""

import functools
import json
from collections.abc import Callable
from typing import Any

import click

from .._options import Limits
from .._spec.files import FileSpec, make_spec
from .._spec.options import StreamOptions


def _storage_options(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter("it must be NAME=VALUE.")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        except RecursionError:
            raise click.BadParameter(f"the value of {name} is nested too deeply.") from None
        is_secret = name in ("key", "secret", "token", "password")  # These may be all digits.
        options[name] = text if is_secret else value
    return options


_input_compression = click.option(
    "--compression",
    type=click.Choice(["auto", "none", "gzip", "zlib"], case_sensitive=False),
    default="auto",
    help="Of the input. By default it is found by content.",
)


_cache = click.option("--cache", metavar="FOLDER", help="Keep what is read from URLs and mounts there.")


def stream_options(spec: FileSpec) -> StreamOptions:
    """Return the common arguments as options for a stream."""
    return {
        "compression": spec.compression,
        "storage_options": spec.storage_options,
        "cache": spec.cache,
        "limits": spec.limits,
    }


def command(
    metavar: str = "FILES...", input_compression: bool = True, cache: bool = True
) -> Callable[[Callable[..., int | None]], click.Command]:
    """Make a command whose function gets `spec` and `as_json`, then its own options.

    Without `input_compression`, the command can give `--compression` a meaning of its own.
    One that judges what is in storage takes no `cache`.
    """

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @click.command()
        @click.argument("files", nargs=-1, required=True, metavar=metavar)
        @click.option("--json", "as_json", is_flag=True, help="Write JSON, and nothing else, to stdout.")
        @click.option(
            "--storage-option",
            multiple=True,
            callback=_storage_options,
            metavar="NAME=VALUE",
            help="For fsspec; VALUE is JSON or text. May be repeated.",
        )
        @click.option(
            "--max-record-bytes",
            type=click.IntRange(1),
            default=Limits.max_record_bytes,
            metavar="N",
            help="Refuse larger records. 1 GiB by default.",
        )
        @functools.wraps(function)
        def run(
            files: tuple[str, ...],
            storage_option: dict[str, Any],
            max_record_bytes: int,
            compression: str = "auto",
            cache: str | None = None,
            **rest: Any,
        ) -> int | None:
            limits = Limits(max_record_bytes=max_record_bytes)
            return function(make_spec(files, compression, storage_option, limits, cache=cache), **rest)

        made = _cache(run) if cache else run
        return _input_compression(made) if input_compression else made

    return decorate
