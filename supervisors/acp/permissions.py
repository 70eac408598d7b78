"""An agent's requests for permission, and the answers that the protocol allows."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs

from creche.model.errors import InvalidInput
from creche.model.text import one_line
from creche.supervisors.acp.tool_calls import describe_call

CANCELLED = {"outcome": {"outcome": "cancelled"}}


@attrs.frozen
class PermissionOption:
    """One of the answers that an agent offers."""

    id: str
    name: str
    #: ``allow_once``, ``allow_always``, ``reject_once`` or ``reject_always``.
    kind: str


@attrs.frozen
class PermissionRequest:
    """An agent's request to use a tool. Every field is the agent's own claim, and unverified."""

    #: What it means to do, on one line.
    title: str
    #: ``read``, ``edit``, ``delete``, ``execute``, ``fetch`` and so on, or ``other``.
    kind: str
    options: tuple[PermissionOption, ...]
    #: The protocol's tool call, with ``rawInput`` and ``locations`` if the agent gave them.
    tool_call: dict[str, Any]

    def describe(self) -> str:
        """The whole call, for a person to judge: its title, paths, input and diffs."""
        return describe_call(self.tool_call)


OnPermission: TypeAlias = Callable[[PermissionRequest], Awaitable[bool | PermissionOption]]


def parse_request(tool_call: dict[str, Any], offered: list[object]) -> PermissionRequest:
    options = []
    for option in offered:
        match option:
            case {"optionId": str(id_), "name": str(name), "kind": str(kind)}:
                options.append(PermissionOption(id_, one_line(name), kind))
    return PermissionRequest(
        title=one_line(str(tool_call.get("title") or "an unnamed tool call")),
        kind=one_line(str(tool_call.get("kind") or "other")),
        options=tuple(options),
        tool_call=tool_call,
    )


def first_option(request: PermissionRequest, *kinds: str) -> PermissionOption | None:
    """The first option of the first of these kinds that the agent offers."""
    return next((o for kind in kinds for o in request.options if o.kind == kind), None)


def chosen_option(request: PermissionRequest, decision: object) -> PermissionOption | None:
    """The option that ``on_permission`` meant. None is a no, for which the agent offers none."""
    if decision is False:
        return first_option(request, "reject_once", "reject_always")
    if decision is True:
        # A yes to one call must never become a standing permission.
        if (chosen := first_option(request, "allow_once")) is None:
            raise InvalidInput(
                "on_permission returned True, but the agent offers no way to allow just once;"
                " return one of request.options instead"
            )
        return chosen
    if isinstance(decision, PermissionOption) and decision in request.options:
        return decision
    raise InvalidInput(
        "on_permission must return True, False or one of request.options,"
        f" not this {type(decision).__name__}"
    )


def render_option(chosen: PermissionOption | None) -> dict[str, Any]:
    if chosen is None:
        return CANCELLED
    return {"outcome": {"outcome": "selected", "optionId": chosen.id}}
