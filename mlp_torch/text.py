"""Users' text, made safe to show and to paste into a shell. This file does not import torch."""

import shlex


def printable(text: str) -> str:
    r"""With control characters written as escapes, so that they can neither steer a terminal nor break an SVG file.

    >>> print(printable("\x1b[31mred"))
    \x1b[31mred
    """
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def quoted(word: object) -> str:
    r"""One word of a shell command.

    >>> print(quoted("it's $HOME"), quoted("\x1b[0m"))
    'it'"'"'s $HOME' $'\x1b[0m'
    """
    if (text := str(word)).replace("\n", "").isprintable():
        return shlex.quote(text)
    plain = (
        char if char.isprintable() and char not in "\\'" else "".join(f"\\x{byte:02x}" for byte in _bytes(char))
        for char in text
    )
    return f"$'{''.join(plain)}'"


def flag(name: str, value: object) -> str:
    """An option with its value, as it can be pasted into a shell.

    >>> flag("drop", "unit price"), flag("drop", "-x"), flag("na", -200)
    ("--drop 'unit price'", '--drop=-x', '--na -200')
    """
    like_a_flag = str(value).startswith("-") and not str(value)[1:].replace(".", "", 1).isdigit()
    return f"--{name.replace('_', '-')}{'=' if like_a_flag else ' '}{quoted(value)}"


def number_text(value: float) -> str:
    """A number with all of its digits, so that it can be given back as an option.

    >>> number_text(12345678.0), number_text(-0.25)
    ('12345678', '-0.25')
    """
    return repr(float(value)).removesuffix(".0")


def _bytes(char: str) -> bytes:
    return char.encode(errors="surrogateescape")
