"""Durable background tasks for agent hosts, on trio. `creche._api` lists what is public."""

import typing as _typing

from creche import _lazy
from creche.model.version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from creche._api import *  # noqa: F403
else:
    # Lazily, so that a command which only reads starts without trio.
    __getattr__, __dir__ = _lazy.exports(globals())
