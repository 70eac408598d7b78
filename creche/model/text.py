"""Make any text fit to store and to show."""

import json
import re

#: The most that a record keeps of an error or a progress report, in characters.
DETAIL_LIMIT = 16_384

_SURROGATE = re.compile("[\ud800-\udfff]")
_HIDDEN = re.compile(
    # A block that is never closed hides the rest: half a secret is still a secret.
    r"<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>.*?(?:<<<END_OPENCLAW_INTERNAL_CONTEXT>>>|\Z)"
    r"|<(tool_calls?|tool_result|function_calls?)(?:\s[^<>]*)?>.*?(?:</\1>|\Z)",
    re.DOTALL,
)
_PROVIDER_ERROR = re.compile(
    r"(?:\w*Error: )?(?:(?:Error code: )?(\d{3}) (?:- )?)?(\{.*)", re.DOTALL
)

_PIECE = 65_536
_WHOLE_WORDS = re.compile(rf".{{1,{_PIECE}}}\S*", re.DOTALL)

_MASK = "***"
_WORD = re.compile(r'[^\s"<>]+')
# A password may hold a slash or an @ that nobody escaped, so it runs to the last @.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?#:\[]{0,256}:(?!\d+[/?#]).{0,512}|[^/?#]{0,2048})@")
_QUERY = re.compile(r"[?#]")
_PARAMETER = re.compile(r"([?&#])([^=&#]*=)?([^&#]*)")


def storable(text: str) -> str:
    """Replace the lone surrogates that UTF-8, and so SQLite, cannot carry."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def one_line(text: str) -> str:
    if len(text) <= _PIECE:
        return " ".join(text.split())
    # A result may be megabytes, and one call of C would hold the GIL throughout.
    pieces = (" ".join(piece[0].split()) for piece in _WHOLE_WORDS.finditer(text))
    return " ".join(filter(None, pieces))


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1].rstrip() + "…"


def visible(text: str) -> str:
    """Drop what a model wrote for its runtime rather than for a reader."""
    return _HIDDEN.sub("", text)


def masked(text: str) -> str:
    """Hide the credentials and query values of the URLs in ``text``. Mask before you clip."""
    return _WORD.sub(_masked_word, text) if "/" in text else text


def _masked_word(match: re.Match[str]) -> str:
    word = match[0]
    if (slash := word.find("/")) < 0:
        return word
    url = word.rstrip("'`)]},.;:")
    after = word[len(url) :]
    if "@" in url:
        url = _CREDENTIALS.sub(f"{_MASK}@", url)
    query = _QUERY.search(url, slash)
    # Some clients quote only the path and the query.
    if query is None or not ("://" in url or "=" in url[query.start() :]):
        return url + after
    start = query.start()
    return url[:start] + _PARAMETER.sub(_masked_parameter, url[start:]) + after


def _masked_parameter(match: re.Match[str]) -> str:
    mark, name, value = match.groups("")
    is_anchor = mark == "#" and not name
    return match[0] if is_anchor or not value else f"{mark}{name}{_MASK}"


def reworded(error: str) -> str:
    """An error that is a model provider's JSON reply, as just its status and message."""
    if not (match := _PROVIDER_ERROR.fullmatch(error)):
        return error
    status, body = match.groups()
    try:
        reply = json.loads(body)
        message = reply.get("error", reply)["message"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return error
    return f"HTTP {status}: {message}" if status else str(message)


def cause(error: str) -> str:
    """The one line of an error that says what went wrong. The rest is output or a traceback."""
    lines = reworded(visible(error).strip()).splitlines() or [""]
    return lines[-1 if lines[0].startswith("Traceback") else 0]


def brief(text: str, limit: int) -> str:
    """The readable part of ``text``, on one line of at most ``limit`` characters."""
    return clip(one_line(visible(text)), limit)


def summary(text: str) -> str | None:
    """``text`` as a record holds a summary: on one line, and absent if blank."""
    return storable(one_line(text)) or None


def detail(text: str) -> str:
    """``text`` as a record holds an error: as given, up to the limit."""
    return storable(clip(text, DETAIL_LIMIT))
