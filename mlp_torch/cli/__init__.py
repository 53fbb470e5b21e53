"""The `mlp-torch` command. Results go to stdout; progress, notices and errors go to stderr."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from importlib import import_module
from typing import Any, TextIO, cast

from mlp_torch.cli.parser import parse
from mlp_torch.text import printable_lines


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe or a file would get a code page without ∂
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with redirect_stderr(cast(TextIO, _Forgiving(sys.stderr))):
        return _run(sys.argv[1:] if arguments is None else arguments)


def _run(arguments: Sequence[str]) -> int:
    try:
        command, options = parse(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = _show_notice
            warnings.filterwarnings("always", module="mlp_torch")
            # Only now is torch imported, so help and mistyped options do not wait for it.
            status: int = import_module(f"mlp_torch.cli.{command}").run(**options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        print(printable_lines(f"error: {error}"), file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in ("out of memory", "allocate")):
            raise
        print("error: out of memory; use smaller --hidden, --batch-size or --members, or fewer rows", file=sys.stderr)
    return 1


def _show_notice(message: Warning | str, *_: Any, **__: Any) -> None:
    print(printable_lines(f"note: {message}"), file=sys.stderr)


class _Forgiving:
    """Stands in for stderr, so that the work goes on when no one is reading its progress any more."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:
            with suppress(OSError):  # or Python would try what is left in the buffer again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)
