"""What an operator can change. Each gives the sentence that the page then shows."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from creche import Conflict, Host, InvalidInput, NotFound, Scope, Session
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters, parsed
from creche.integrations.web.rows import Json
from creche.integrations.web.task_list import BULK

_AMOUNT = re.compile(r"[0-9]*\.?[0-9]+")
_REASON = "Cancelled from the web page."


async def cancel(host: Host[Any], given: Parameters) -> Json:
    result = await host.cancel(given["id"], reason=_REASON)
    if not result:
        raise (Conflict if result.found else NotFound)(result.reason)
    return {"said": "Cancelled."}


async def cancel_flow(host: Host[Any], given: Parameters) -> Json:
    result = await (await host.flow(given["id"])).cancel(reason=_REASON)
    if not result.cancelled:
        raise Conflict(result.reason)
    return {"said": "Cancelled."}


async def answer(host: Host[Any], given: Parameters) -> Json:
    # The value comes as JSON text, since a browser would round a large integer.
    value, task_id = parsed(given["value"], "the answer"), given["task"]
    await host.answer(given["question"], value, via="the web page")
    if await _any_unserved(host, [task_id]):
        return {"said": "The answer is saved. The task gets it when a host opens that can run it."}
    return {"said": "Answered."}


async def retry(host: Host[Any], given: Parameters) -> Json:
    new = await host.retry(given["id"], from_step=given.number("from_step"))
    return await _queued(host, f"Retried as {new.id[-8:]}.", [new.id]) | {"id": new.id}


async def retry_many(host: Host[Any], given: Parameters) -> Json:
    """Retry just the tasks that the operator was shown, whatever has failed since."""
    task_ids, made, refusals = given.words("ids", BULK), [], []
    for task_id in task_ids:
        try:
            made.append((await host.retry(task_id)).id)
        except (Conflict, NotFound) as error:
            refusals.append(str(error))
    said = f"Retried {len(made):,} of {len(task_ids):,}."
    return await _queued(
        host, f"{said} The first refusal: {refusals[0]}." if refusals else said, made
    )


async def pause(host: Host[Any], given: Parameters) -> Json:
    await host.pause(given["id"])
    return {"said": "Paused, with its descendants. Steps that are running will finish."}


async def unpause(host: Host[Any], given: Parameters) -> Json:
    await host.unpause(given["id"])
    return await _queued(host, "Unpaused.", [given["id"]])


async def set_budget(host: Host[Any], given: Parameters) -> Json:
    """The amounts come as text, so that each is the decimal that was typed."""
    caps = parsed(given["budget"], "the budget")
    if not isinstance(caps, dict) or not all(_AMOUNT.fullmatch(str(n)) for n in caps.values()):
        raise InvalidInput("the budget must give each unit a number, such as 2.50")
    await host.set_budget(given["id"], {unit: Decimal(str(n)) for unit, n in caps.items()})
    return await _queued(host, "The budget is saved.", [given["id"]])


async def redeliver(host: Host[Any], given: Parameters) -> Json:
    await host.redeliver(given["id"])
    return {"said": "The final notice is queued to be sent again."}


async def dismiss(host: Host[Any], given: Parameters) -> Json:
    await host.dismiss(given["id"])
    return {"said": "The notice is dismissed."}


async def run_job(host: Host[Any], given: Parameters) -> Json:
    run = await _owner(host, given).run_job(given["id"])
    return await _queued(host, f"Spawned {run.id[-8:]}.", [run.id]) | {"id": run.id}


async def pause_job(host: Host[Any], given: Parameters) -> Json:
    await _owner(host, given).pause_job(given["id"])
    return {"said": "The job is paused."}


async def unpause_job(host: Host[Any], given: Parameters) -> Json:
    await _owner(host, given).unpause_job(given["id"])
    return {"said": "The job is on its schedule again."}


async def recover(host: Host[Any], given: Parameters) -> Json:
    await host.maintenance(apply=True)
    return {"said": "Swept. Resumable tasks wait for a host, and the others are marked lost."}


def _owner(host: Host[Any], given: Parameters) -> Session[Any]:
    return (host.system if Scope(given["scope"]) is Scope.SYSTEM else host.session)(given["owner"])


async def _queued(host: Host[Any], said: str, task_ids: Iterable[str]) -> Json:
    waits = " No open host can run it yet." if await _any_unserved(host, task_ids) else ""
    return {"said": said + waits}


async def _any_unserved(host: Host[Any], task_ids: Iterable[str]) -> bool:
    hosts = await host.hosts()
    for task_id in task_ids:
        if (task := await host.get(task_id)) and task.active and rows.lacks_host(hosts, task):
            return True
    return False
