"""Finding code and JSON in a reply's Markdown."""

import re
import textwrap
from collections.abc import Collection

# A block that is never closed runs to the end of the reply.
_FENCED = re.compile(
    r"""(?<![`~])(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+\#.-]*+)(?:[ \t][^\n`]{0,80}+)?\n
        (?P<code>.*?)(?:^[ \t]*+(?P=fence)|(?P=fence)[ \t]*+$|\Z)""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_ON_ONE_LINE = re.compile(r"```(?:(?:python|sql|json)\b)?[ \t]*+([^\n`]++)```", re.IGNORECASE)


def code_blocks(reply: str, languages: Collection[str], *, dedent: bool = True) -> list[str]:
    """List the code in a reply's fenced blocks that are marked with one of the `languages`.

    If there are none, it tries blocks with no language, then fences on one line, and then the text in a tag
    such as `<answer>`.
    """
    reply = reply.replace("\r\n", "\n")
    fenced = [(found["language"].lower(), found["code"]) for found in _FENCED.finditer(reply)]
    blocks = (
        [code for language, code in fenced if language in languages]
        or [code for language, code in fenced if not language]
        or _ON_ONE_LINE.findall(reply)
        or _tagged(reply, ("answer", "code", *languages))
    )
    return [textwrap.dedent(code) if dedent else code for code in blocks if code.strip()]


def _tagged(reply: str, tags: Collection[str]) -> list[str]:
    for tag in tags:
        before, closed, _ = reply.rpartition(f"</{tag}>")
        if closed and f"<{tag}>" in before:
            return [before.rpartition(f"<{tag}>")[2]]
    return []
