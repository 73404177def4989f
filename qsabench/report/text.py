"""Escaping control characters in users' text, so that it cannot act on a terminal or break a parser."""

import re

# Control characters, and those that reorder or hide the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """`text` with anything that a terminal or a parser would act on spelt out. Line breaks stay."""
    text = text.replace("\r\n", "\n").replace("\t", "    ")
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
