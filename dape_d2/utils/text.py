"""Users' text in formats that would run or refuse some of it."""

import re

# XML has no way to write these, and reads a carriage return as a line feed.
NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def csv_text(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]", text) else text


def xml_text(text: str) -> str:
    """With Python's escapes for the characters that XML cannot hold."""
    return NOT_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
