"""A stored traceback, cut down to the frames that a user can do something about."""

import re

# By folder and not by this package's own path, since the host may be installed somewhere else.
_RUNTIME = r"(?:creche/(?:actors|cli|integrations|model|storage|supervisors|testing)|trio/_core)"
# In an exception group, each line begins with a margin.
_OWN_FRAME = re.compile(rf'^( *\| |)  File ".*/{_RUNTIME}/.*\n(?:\1    .*\n)*', re.M)
_NO_FRAMES = re.compile(
    r"^[ |+]*(?:Exception Group )?Traceback \(most recent call last\):\n(?!(?: *\| )?  File)", re.M
)


def without_own_frames(detail: str) -> str:
    """A `TaskEvent.detail` without the frames of creche and of trio's scheduler."""
    return _NO_FRAMES.sub("", _OWN_FRAME.sub("", detail))
