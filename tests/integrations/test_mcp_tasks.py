"""The Tasks extension's rules, request by request. The Python SDK's client has no calls for it."""

import contextlib
from typing import Literal

import attrs
import mcp
import pydantic
import pytest
import trio
from mcp import types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp_tools import Person, open_agent

import creche

YES = {"action": "accept", "content": {"answer": True}}


class Reply(types.Result):
    model_config = pydantic.ConfigDict(extra="allow")


class Created(Reply):
    result_type: Literal["task"]


class Tasks(ClientExtension):
    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        return [ResultClaim(result_type="task", model=Created, resolve=None)]


class Params(types.RequestParams):
    model_config = pydantic.ConfigDict(extra="allow")


@attrs.frozen
class Requester:
    client: mcp.Client

    async def start(self, name, **arguments):
        created = await self.client.session.call_tool(
            f"start_{name}", arguments, allow_claimed=True
        )
        return created.model_extra["taskId"]

    async def __call__(self, verb, task, **more):
        method = mcp.Method(f"tasks/{verb}", Params, Reply)
        return (await self.client.request(method, Params(taskId=task, **more))).model_extra

    async def asked(self, task):
        await trio.sleep(1)
        return (await self("get", task)).get("inputRequests", {})


@contextlib.asynccontextmanager
async def open_requester(host, *offer, forms=True):
    person = Person() if forms else None
    async with open_agent(host, *offer, person=person, extensions=[Tasks()]) as agent:
        yield Requester(agent.client)


@creche.task(resume=True)
async def ask(ctx) -> bool:
    return await ctx.wait_signal("ok", bool, prompt="Ship it?")


@pytest.mark.parametrize("error", [PermissionError("secret"), creche.Blocked("Needs a key.")])
async def test_a_task_with_no_result_completes_with_an_error_result(open_host, error):
    @creche.task
    async def fail(ctx) -> None:
        raise error

    async with open_host(tasks=[fail]) as host, open_requester(host, fail) as tasks:
        task = await tasks.start("fail")
        record = await (await host.handle(task)).wait()
        ended = await tasks("get", task)
    assert (ended["status"], ended["result"]["isError"]) == ("completed", True)
    assert ended["ttlMs"] == record.cleanup_after - record.created_at
    assert "secret" not in str(ended)


async def test_a_client_with_no_forms_is_sent_none_and_is_told_the_question(open_host):
    async with open_host(tasks=[ask]) as host, open_requester(host, ask, forms=False) as tasks:
        task = await tasks.start("ask")
        assert await tasks.asked(task) == {}
        state = await tasks("get", task)
    assert (state["status"], state["ttlMs"]) == ("working", None)
    assert "Ship it?" in state["statusMessage"]


async def test_a_key_stays_the_same_until_it_has_a_response_and_is_then_spent(open_host):
    async with open_host(tasks=[ask]) as host, open_requester(host, ask) as tasks:
        task = await tasks.start("ask")
        [first] = await tasks.asked(task)
        assert [*await tasks.asked(task)] == [first]
        await tasks("update", task, inputResponses={first: {"action": "accept", "content": {}}})
        await tasks("update", task, inputResponses={first: YES, "never issued": YES})
        [second] = await tasks.asked(task)
        assert second != first
        await tasks("update", task, inputResponses={second: {"action": "decline"}})
        assert (await tasks("get", task))["status"] == "working"
        assert len(await host.questions()) == 1


async def test_a_response_sent_for_another_task_is_ignored(open_host):
    async with open_host(tasks=[ask]) as host, open_requester(host, ask) as tasks:
        one, other = await tasks.start("ask"), await tasks.start("ask")
        [key] = await tasks.asked(one)
        await tasks("update", other, inputResponses={key: YES})
        assert len(await host.questions()) == 2


async def test_a_poll_during_an_update_brings_no_second_form(open_host):
    async with open_host(tasks=[ask]) as host, open_requester(host, ask) as tasks:
        task = await tasks.start("ask")
        [key] = keys = set(await tasks.asked(task))

        async def poll():
            for _ in range(5):
                keys.update((await tasks("get", task)).get("inputRequests", ()))

        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(poll)
            await tasks("update", task, inputResponses={key: YES})
    assert keys == {key}


async def test_a_question_that_its_task_asks_again_gets_a_new_key(open_host):
    @attrs.frozen
    class Pick:
        number: int = attrs.field(validator=attrs.validators.gt(0))

    @creche.task(resume=True)
    async def pick(ctx) -> int:
        return (await ctx.wait_signal("pick", Pick, prompt="Which?")).number

    async with (
        open_host(tasks=[pick], settings=creche.Settings(unload_after=1)) as host,
        open_requester(host, pick) as tasks,
    ):
        task = await tasks.start("pick")
        [key] = await tasks.asked(task)
        await trio.sleep(5)  # Once it is unloaded, only its replay runs the validator.
        response = {"action": "accept", "content": {"number": 0}}
        await tasks("update", task, inputResponses={key: response})
        [(again, form)] = (await tasks.asked(task)).items()
    assert again != key
    assert "refused" in form["params"]["message"]


async def test_a_cancel_is_acknowledged_without_waiting_for_cleanup(open_host):
    @creche.task
    async def slow(ctx) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with ctx.settling():
                await trio.sleep(30)

    async with open_host(tasks=[slow]) as host, open_requester(host, slow) as tasks:
        task = await tasks.start("slow")
        await trio.sleep(1)
        await tasks("cancel", task)
        assert (await tasks("get", task))["status"] == "working"
        await trio.sleep(31)
        assert (await tasks("get", task))["status"] == "cancelled"
        await tasks("cancel", task)


async def test_only_the_id_of_one_of_the_sessions_tasks_is_known(open_host):
    async with open_host(tasks=[ask]) as host, open_requester(host, ask) as tasks:
        await tasks.start("ask")
        theirs = await host.session("other").spawn(ask())
        for token in (theirs.id, "me", "", "nothing"):
            for verb, more in [("get", {}), ("cancel", {}), ("update", {"inputResponses": {}})]:
                with pytest.raises(mcp.MCPError, match="Task not found") as refused:
                    await tasks(verb, token, **more)
                assert refused.value.code == -32602


@pytest.mark.parametrize(("mode", "code"), [("auto", -32021), ("legacy", -32601)])
async def test_a_client_without_the_extension_is_refused_its_methods(open_host, mode, code):
    async with open_host(tasks=[ask]) as host, open_agent(host, ask, mode=mode) as agent:
        with pytest.raises(mcp.MCPError) as refused:
            await Requester(agent.client)("get", await agent.start("ask"))
    assert refused.value.code == code
