"""Read the events that an OpenClaw agent run emits."""

from collections.abc import Mapping
from typing import Any

from creche.model.enums import Status
from creche.model.text import clip, storable

_TIMEOUT_PHASES = ("preflight", "provider", "post_turn")
_CANCELLED = ("cancelled", "canceled", "aborted", "superseded")
_NAME_LENGTH = 200


def ending(data: Mapping[str, Any]) -> Status | None:
    """The status that a ``lifecycle`` event ends its run with, if it ends it."""
    phase, stop = data.get("phase"), data.get("stopReason")
    if phase not in ("end", "error"):
        return None
    errored, aborted = phase == "error", data.get("aborted") is True
    cut_short, said = aborted and not errored, str(data.get("status")).lower()
    first_match = (
        (data.get("timeoutPhase") in _TIMEOUT_PHASES, Status.TIMED_OUT),
        (stop == "superseded", Status.CANCELLED),
        (cut_short and data.get("providerStarted") is True and stop != "restart", Status.TIMED_OUT),
        (data.get("livenessState") == "blocked", Status.FAILED),
        (stop in ("aborted", "restart"), Status.CANCELLED),
        (stop in ("rpc", "stop") and (errored or aborted), Status.CANCELLED),
        (said in _CANCELLED and stop != "timeout", Status.CANCELLED),
        (data.get("livenessState") == "abandoned", Status.FAILED),
        (cut_short or stop == "timeout" or said in ("timeout", "timed_out"), Status.TIMED_OUT),
        (errored or stop == "error" or said in ("error", "failed"), Status.FAILED),
    )
    return next((status for holds, status in first_match if holds), Status.SUCCEEDED)


def tool_begun(data: Mapping[str, Any]) -> str | None:
    """The name of the tool that a ``tool`` event starts, if it starts one."""
    name = data.get("name")
    if data.get("phase") != "start" or not isinstance(name, str):
        return None
    return clip(storable(name).strip(), _NAME_LENGTH) or None


def cause(data: Mapping[str, Any], status: Status) -> str | None:
    """What to record for an ending that brings no error of its own."""
    if status is Status.FAILED and data.get("livenessState") == "blocked":
        return "Agent run blocked before producing a usable result."
    if status is Status.CANCELLED and data.get("stopReason") == "aborted":
        return "agent run aborted"
    return None
