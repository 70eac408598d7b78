"""One delivery attempt: call a notice's channel, and decide what the result means.

The task's actor makes the attempt (`TaskActor.deliver`), when `Outbox` wakes it. The notice is then
received, due again after a backoff, or moved to the inbox.
"""

import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Mapping

import attrs
import trio

from creche.actors.plugin_calls import is_for_the_host
from creche.model import outcomes
from creche.model.enums import DeliveryStatus
from creche.model.errors import InvalidInput
from creche.model.notices import Notice, SendFailed
from creche.model.plugins import Tracer
from creche.model.settings import Settings
from creche.model.task import Owner
from creche.storage import notices, outbox
from creche.storage.db.transaction import Operation
from creche.storage.outbox import PendingSend

logger = logging.getLogger("creche")

Send = Callable[[Notice], Awaitable[object]]


@attrs.frozen
class Channels:
    """A host's channels. It keeps no state, so all of the host's task actors use the same."""

    by_name: Mapping[str, Send]
    session_is_missing: Callable[[Owner], Awaitable[bool]]
    tracer: Tracer
    settings: Settings

    async def try_to_send(self, send: PendingSend) -> Operation[None]:
        """Try once, and give the operation that records how it went."""
        notice = send.notice
        if await self.session_is_missing(notice.owner):
            logger.warning("the session of %s is gone; it goes to the inbox", notice.key)
            status = DeliveryStatus.PARENT_MISSING
            return lambda tx: outbox.divert(tx, send, status, "the session is gone", tries=0)
        if (failure := await self._call_channel(send)) is None:
            return lambda tx: notices.receive(tx, notice.key, notice.owner)
        # The cause may quote the notice, so it goes in the ledger and not in the log.
        channel, tries = send.channel, send.failures + 1
        if last := failure.final or tries >= self.settings.send_attempts:
            said = "the channel %r failed to send %s at try %d, the last; it goes to the inbox"
            logger.error(said, channel, notice.key, tries)
        else:
            logger.warning("the channel %r failed to send %s", channel, notice.key)
        return lambda tx: outbox.fail(tx, send, failure, last=last)

    async def _call_channel(self, send: PendingSend) -> SendFailed | None:
        limit = self.settings.send_timeout
        try:
            with trio.move_on_after(limit), self.tracer.delivery(send.task.public(), send.notice):
                sending = self.by_name[send.channel](send.notice)
                if not inspect.isawaitable(sending):
                    # It may well have sent the notice, and would at every further try.
                    raise SendFailed("a channel must be an async function", final=True)
                await sending
                return None
        except BaseException as error:
            if is_for_the_host(error):
                raise
            return _plain_failure(outcomes.first_cause(error))
        return SendFailed(f"no answer in {limit:g} s")


def _plain_failure(cause: BaseException) -> SendFailed:
    """A `SendFailed` of that very class. A subclass may have a broken ``__str__``, or no fields."""
    if isinstance(cause, SendFailed):
        message = outcomes.text_of(cause)
        with contextlib.suppress(InvalidInput):
            return SendFailed(
                type(cause).__name__ if message is None else message,
                retry_after=getattr(cause, "retry_after", None),
                final=getattr(cause, "final", False),
                hold_recipient=getattr(cause, "hold_recipient", False),
            )
    return SendFailed(outcomes.describe(cause))
