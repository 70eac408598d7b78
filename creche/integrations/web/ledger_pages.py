"""The pages that are about the whole ledger."""

from typing import Any

import attrs

from creche import Host, InvalidInput, Status
from creche.integrations.web import rows
from creche.integrations.web.parameters import Parameters
from creche.integrations.web.rows import Json

#: A badge counts no further.
_BADGE = 100
#: The length in seconds, and the number, of the periods in each range of the chart.
_RANGES = {"hour": (60, 60), "day": (1800, 48), "week": (3 * 3600, 56)}


async def overview(host: Host[Any], given: Parameters) -> Json:
    summary, hosts = await host.summary(), await host.hosts()
    counts, dead = summary.by_status, [each for each in hosts if not each.alive]
    stranded = sum(each.tasks_held for each in dead)
    return {
        "directory": str(host.state_dir),
        "counts": {
            "all": summary.total,
            "running": max(0, counts[Status.RUNNING] - stranded),
            "queued": counts[Status.QUEUED],
            "succeeded": counts[Status.SUCCEEDED] - summary.blocked,
            "blocked": summary.blocked,
            "failures": summary.failures,
            "cancelled": counts[Status.CANCELLED],
        },
        "questions": len(await host.questions(prompted=True, limit=_BADGE)),
        "notices": len(await host.undelivered(limit=_BADGE)),
        "hosts": sum(each.alive and bool(each.definitions) for each in hosts),
        "dead": [
            {"id": each.host_id, "pid": each.pid, "tasks": each.tasks_held}
            for each in dead
            if each.tasks_held
        ],
    }


async def throughput(host: Host[Any], given: Parameters) -> Json:
    if (span := _RANGES.get(given.get("range") or "hour")) is None:
        raise InvalidInput(f"range must be one of: {', '.join(_RANGES)}")
    periods = await host.throughput(period=span[0], periods=span[1])
    return {"periods": list(map(attrs.asdict, periods))}


async def questions(host: Host[Any], given: Parameters) -> Json:
    start = given.number("start") or 0
    asked = await host.questions(prompted=True, start=start, limit=rows.PAGE + 1)
    page = asked[: rows.PAGE]
    tasks = {task_id: await host.get(task_id) for task_id in {each.task_id for each in page}}
    return {
        "more": len(asked) > rows.PAGE,
        "questions": [
            rows.of_question(question) | {"task": rows.link(task) | {"owner": task.owner_key}}
            for question in page
            if (task := tasks[question.task_id])
        ],
    }


async def flows(host: Host[Any], given: Parameters) -> Json:
    found = await host.flows(managed=True, after=given.get("after"), limit=rows.PAGE + 1)
    return {
        "more": len(found) > rows.PAGE,
        "flows": [
            {
                "id": flow.flow_id,
                "title": rows.title(flow),
                "state": flow.status,
                "owner": flow.owner_key,
                "note": rows.clip(flow.blocked_summary or flow.current_step),
                "updated_at": flow.updated_at,
            }
            for flow in found[: rows.PAGE]
        ],
    }


async def jobs(host: Host[Any], given: Parameters) -> Json:
    found = await host.jobs(start=given.number("start") or 0, limit=rows.PAGE + 1)
    page = found[: rows.PAGE]
    runs = [run for job in page if job.last_task_id and (run := await host.get(job.last_task_id))]
    last = {row["id"]: row for row in await rows.of_tasks(host, runs)}
    return {
        "more": len(found) > rows.PAGE,
        "jobs": [
            {
                "id": job.job_id,
                "label": job.label,
                "owner": job.owner_key,
                "scope": job.scope_kind,
                "expr": job.expr,
                "tz": job.tz,
                "definition": job.definition,
                "paused": job.paused,
                "warning": job.warning,
                "next_at": job.next_at,
                "last": last.get(job.last_task_id),
            }
            for job in page
        ],
    }


async def capacity(host: Host[Any], given: Parameters) -> Json:
    own = host.statistics().host_id
    return {
        "hosts": [attrs.asdict(each) | {"own": each.host_id == own} for each in await host.hosts()],
        "lanes": list(map(attrs.asdict, await host.lanes())),
        "rates": list(map(attrs.asdict, await host.rates())),
        "usage": await host.usage(),
    }


async def notices(host: Host[Any], given: Parameters) -> Json:
    found = await host.undelivered(after=given.number("after") or 0, limit=rows.PAGE + 1)
    return {
        "more": len(found) > rows.PAGE,
        "notices": [
            {
                "cursor": notice.cursor,
                "task": notice.task_id,
                "kind": notice.kind,
                "state": notice.state,
                "text": notice.excerpt,
                "why": rows.clip(notice.why, 500),
                "channel": notice.origin and notice.origin.channel,
                "session": notice.session_key,
                "tries": notice.tries,
                "next_try_at": notice.next_try_at,
            }
            for notice in found[: rows.PAGE]
        ],
    }
