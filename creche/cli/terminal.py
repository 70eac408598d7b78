"""Print a task's text so that the terminal never obeys a control sequence in it."""

import json
import os
import re
import signal
import sys
from typing import TextIO

# Controls (C0 but for the tab, DEL, C1), the marks that reorder text, and lone surrogates.
_ACTIVE = re.compile(
    "[\0-\b\n-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def inert(text: str) -> str:
    """``text`` with whatever a terminal would obey spelt out, as in ``\\x1b``."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def plain(text: str) -> str:
    """Like `inert`, with line breaks and tabs as spaces."""
    return text if text.isprintable() else inert(" ".join(text.split()))


def say(*lines: str) -> None:
    sys.stdout.write("".join(f"{inert(line)}\n" for line in lines))


def say_json(value: object) -> None:
    print(json_text(value))


def json_text(value: object) -> str:
    """Escaping all but ASCII also disarms the controls that JSON itself would let through."""
    import msgspec  # slow to import, and a table has no need of it

    try:
        # With an indent, `json` is written in Python, and is several times slower.
        return msgspec.json.format(json.dumps(value), indent=2)
    except msgspec.DecodeError:  # it has a lone surrogate
        return json.dumps(value, indent=2)


def warn(message: str) -> None:
    """Print on stderr. A failure to write is ignored, so that it cannot change the exit code."""
    try:
        print(plain(message), file=sys.stderr, flush=True)
    except OSError:
        give_up_on(sys.stderr)


def give_up_on(stream: TextIO) -> None:
    """Discard a broken stream's output, or Python would report an error as it flushes at exit."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def heeded(*numbers: signal.Signals) -> list[signal.Signals]:
    """Those of the signals that the caller does not ignore, as nohup ignores SIGHUP."""
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def stop_signals() -> list[signal.Signals]:
    """The signals that a server handles by stopping in good order.

    If one killed it, the commands that its tasks run would go on, out of the terminal's reach.
    """
    return [signal.SIGINT, signal.SIGTERM, *heeded(signal.SIGHUP, signal.SIGQUIT)]
