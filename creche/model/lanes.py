"""A lane's size, and what it is counted over."""

from typing import final

import attrs

from creche.model import validation
from creche.model.errors import InvalidInput


@final
@attrs.frozen
class Lane:
    """How many of a lane's tasks may work at once. ``Lane(n)`` is the same as a plain ``n``."""

    slots: int
    #: Count the slots over all hosts of the ledger, and not for each.
    shared: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        validation.integer(self.slots, "a lane's slots", least=1)
        if not isinstance(self.shared, bool):
            raise InvalidInput(f"shared must be True or False; got {self.shared!r}")
