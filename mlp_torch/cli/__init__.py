"""The `mlp-torch` command. Results go to stdout; progress, notices and errors go to stderr."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from mlp_torch.cli.parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe or a file would get a code page without ∂
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        command, options = parse(sys.argv[1:] if arguments is None else arguments)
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
        print(f"error: {error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in ("out of memory", "allocate")):
            raise
        print("error: out of memory; use smaller --hidden, --batch-size or --members, or fewer rows", file=sys.stderr)
    return 1


def _show_notice(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"note: {message}", file=sys.stderr)
