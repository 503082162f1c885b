"""From a file's bytes to its text."""

import re

import chardet

# What editors and spreadsheets save. Among all that chardet knows, a short file often gets a rare one.
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1250", "cp1251", "cp1252",
    "cp1253", "cp1254", "cp1255", "cp1256", "mac-roman", "gb18030", "big5", "cp932", "cp949",
)  # fmt: skip
_ASCII = re.compile(r"[\x00-\x7f]+")
_FENCE = re.compile(r"\A\s*?^```\w*[ \t\r]*$|^```\s*\Z", re.MULTILINE)


def table_encoding(content: bytes) -> str:
    """Name a table's encoding. UTF-8 with a few damaged bytes is still UTF-8, and no legacy encoding."""
    if b"\0" not in content:
        beyond_ascii = _ASCII.sub("", content.decode(errors="replace"))
        if 2 * beyond_ascii.count("\ufffd") <= len(beyond_ascii):
            return "utf-8"
    found = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"  # it names none for text that holds many control characters


def decode(content: bytes, encoding: str) -> str:
    """Decode a file, and drop the Markdown fence that comes with text copied from a chat."""
    text = content.decode(encoding).removeprefix("\ufeff")
    if text[:100].lstrip().startswith("```"):
        return _FENCE.sub(lambda fence: "\n" * fence[0].count("\n"), text)
    return text
