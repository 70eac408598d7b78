"""An agent on the official Python SDK. With permission, it saves its prompt as note.txt.

If it is given a path, it appends to that file a line for each thing that it is told.
"""

import asyncio
import gc
import sys
from pathlib import Path

gc.disable()  # scanning the SDK's models would double the cost of this short process

import acp  # noqa: E402
from acp import schema  # noqa: E402

gc.freeze()


def log(event):
    for path in sys.argv[1:]:
        with open(path, "a") as file:
            print(event, file=file)


class NoteTaker(acp.Agent):
    def on_connect(self, conn):
        self.client = conn

    async def initialize(self, protocol_version, **_):
        sessions = schema.SessionCapabilities(close=schema.SessionCloseCapabilities())
        return acp.InitializeResponse(
            protocol_version=acp.PROTOCOL_VERSION,
            agent_capabilities=schema.AgentCapabilities(session_capabilities=sessions),
        )

    async def new_session(self, cwd, **_):
        self.note = Path(cwd, "note.txt")
        self.cancelled = asyncio.Event()
        return acp.NewSessionResponse(session_id="notes-1")

    async def say(self, session_id, text):
        chunk = schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))
        await self.client.session_update(session_id=session_id, update=chunk)

    async def prompt(self, session_id, prompt, **_):
        await self.say(session_id, "I will save that.")
        call = schema.ToolCallStart(tool_call_id="save", title="Write note.txt", kind="edit")
        await self.client.session_update(session_id=session_id, update=call)
        answer = await self.client.request_permission(
            session_id=session_id,
            tool_call=schema.ToolCallUpdate(tool_call_id="save"),
            options=[
                schema.PermissionOption(option_id="always", name="Always", kind="allow_always"),
                schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once"),
                schema.PermissionOption(option_id="no", name="No", kind="reject_once"),
            ],
        )
        if answer.outcome.outcome == "cancelled":
            await self.cancelled.wait()
            log("permission cancelled")
            return acp.PromptResponse(stop_reason="cancelled")
        log(f"permission {answer.outcome.option_id}")
        if answer.outcome.option_id == "no":
            await self.say(session_id, "I was not allowed to save it.")
        else:
            self.note.write_text(prompt[0].text, encoding="utf-8")
            await self.say(session_id, "Saved ")
            await self.say(session_id, "to note.txt.")
        return acp.PromptResponse(stop_reason="end_turn")

    async def cancel(self, session_id, **_):
        log(f"cancel {session_id}")
        self.cancelled.set()

    async def close_session(self, session_id, **_):
        log(f"close {session_id}")
        return schema.CloseSessionResponse()


asyncio.run(acp.run_agent(NoteTaker()))
