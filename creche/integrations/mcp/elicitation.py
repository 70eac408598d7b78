"""Put tasks' questions to the person, as forms that the client shows and the model never sees.

A form is sent under a key, and MCP allows no key to be used again once it has had a response. So a
key has the question's id, a mark of this server, and the number of responses so far. A question
whose answer did not fit comes again under a new key, with the reason. One that the person
dismissed stays open, and is not shown again until `Elicitor.ask_again`.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
from mcp import types
from mcp.server import ServerRequestContext

import creche
from creche.integrations.mcp.forms import QuestionForm
from creche.integrations.mcp.replies import PAGE, encodable

#: The most questions to keep track of. One that is forgotten is shown once more.
_REMEMBERED = 10_000
_VIA = "an MCP form"
# A prompt may quote the model, and these could hide or reorder what the person approves.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)")


@attrs.define
class _Asking:
    responses: int = 0
    misfit: str | None = None
    stage: Literal["open", "answering", "answered", "dismissed"] = "open"


def shows_forms(request: ServerRequestContext[Any]) -> bool:
    capabilities = request.session.client_capabilities
    modes = capabilities.elicitation if capabilities else None
    # A client that names no mode has forms.
    return modes is not None and (modes.form is not None or modes.url is None)


class Elicitor:
    def __init__(self) -> None:
        self._mark = secrets.token_hex(4)
        self._asking: dict[str, _Asking] = {}

    async def forms(
        self, session: creche.Session[Any], questions: Iterable[creche.Question]
    ) -> dict[str, types.ElicitRequest]:
        """By key, a form for each question that the person has yet to respond to."""
        forms = {}
        for question in questions:
            state = self._state(question.id)
            # `questions` may have been read before the answer was stored. If the question is open
            # even now, the task has refused that answer.
            if state.stage == "answered" and question in await session.questions(question.task_id):
                state.stage, state.misfit = "open", "the task refused it"
            # Nobody should approve a prompt that was cut short, so a very long one gets no form.
            if state.stage == "open" and question.prompt and len(question.prompt) <= PAGE:
                forms[self._key(question.id)] = self._form(question)
        return forms

    async def receive(
        self,
        session: creche.Session[Any],
        questions: Iterable[creche.Question],
        responses: Mapping[str, object],
    ) -> None:
        """Give the responses to those of ``questions`` that they are for, and ignore the rest."""
        by_id = {question.id: question for question in questions if question.prompt is not None}
        for key, response in responses.items():
            question = by_id.get(key.rpartition("#")[0])
            if question is None or not isinstance(response, types.ElicitResult):
                continue
            # Until this server has had a response, take one to a form that an earlier server sent.
            if self._state(question.id).responses and key != self._key(question.id):
                continue
            state = self._keep(question.id)
            state.responses += 1
            if response.action != "accept":
                state.stage, state.misfit = "dismissed", None
                continue
            state.stage, state.misfit = "answering", None
            try:
                state.misfit = await _answer(session, question, response.content or {})
            finally:
                state.stage = "open" if state.misfit else "answered"

    def dismissed(self, question: creche.Question) -> bool:
        return self._state(question.id).stage == "dismissed"

    def ask_again(self, questions: Iterable[creche.Question]) -> None:
        for question in filter(self.dismissed, questions):
            self._state(question.id).stage = "open"

    def _key(self, question_id: str) -> str:
        return f"{question_id}#{self._mark}.{self._state(question_id).responses}"

    def _form(self, question: creche.Question) -> types.ElicitRequest:
        # The task's title is left out, since the model may have written it.
        message = f"{question.prompt}\n\n(Task {question.task_id[-8:]})"
        if misfit := self._state(question.id).misfit:
            message += f"\nThe last answer did not fit: {misfit}"
        message = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], message)
        return types.ElicitRequest(
            params=types.ElicitRequestFormParams(
                message=encodable(message), requested_schema=QuestionForm(question).schema()
            )
        )

    def _state(self, question_id: str) -> _Asking:
        return self._asking.get(question_id) or _Asking()

    def _keep(self, question_id: str) -> _Asking:
        state = self._asking.setdefault(question_id, _Asking())
        if len(self._asking) > _REMEMBERED:
            del self._asking[next(iter(self._asking))]
        return state


async def _answer(
    session: creche.Session[Any], question: creche.Question, content: Mapping[str, object]
) -> str | None:
    """Gives the reason if the form's content does not fit."""
    try:
        await session.answer(question.id, QuestionForm(question).read(content), via=_VIA)
    except creche.InvalidInput as error:
        return str(error)
    except (creche.Conflict, creche.NotFound):
        pass  # It was answered elsewhere, or its time ran out, while the form was up.
    return None
