"""For tests of the MCP server: a model, a person, and the command's arguments."""

import contextlib
import json

import mcp
from mcp import types

from creche.integrations.mcp import create_server


class Agent:
    def __init__(self, client):
        self.client = client

    async def __call__(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    async def start(self, name, /, **arguments):
        return (await self(f"start_{name}", **arguments))["task"]

    async def refusal(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text

    async def tools(self):
        return {tool.name: tool for tool in (await self.client.list_tools()).tools}


class Person:
    """Responds to each form in turn: with its content, or with "decline" or "cancel"."""

    def __init__(self, *responses):
        self.responses, self.forms = list(responses), []

    async def __call__(self, _, form):
        self.forms.append(form)
        response = self.responses.pop(0)
        if isinstance(response, str):
            return types.ElicitResult(action=response)
        return types.ElicitResult(action="accept", content=response)


@contextlib.asynccontextmanager
async def open_agent(host, *offer, person=None, allow_answers=False, **options):
    server = create_server(host.session("me"), offer=offer, allow_answers=allow_answers)
    async with mcp.Client(server, elicitation_callback=person, **options) as client:
        yield Agent(client)


def arguments(state, *more, app="mcp_app:tasks"):
    options = ["--state-dir", str(state), "--session", "me", "--app", app, *more]
    return ["-W", "error", "-m", "creche", "mcp", *options]
