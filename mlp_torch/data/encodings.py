"""Which encoding a text file is in."""

from charset_normalizer import from_bytes

GUESSED = ["utf_8", "utf_16", "cp1252", "latin_1"]


def encoding_of(content: bytes) -> str:
    guess = from_bytes(content, cp_isolation=GUESSED, threshold=1e9, preemptive_behaviour=False).best()
    return guess.encoding if guess else "utf_8"
