"""``creche questions`` and ``creche answer``."""

import contextlib
import shlex
from collections.abc import Iterator

from creche.cli.formatting import excerpt
from creche.cli.invocation import VIA, Cli
from creche.cli.options import checked_limit
from creche.cli.terminal import plain, say, say_json
from creche.cli.tokens import task_named
from creche.model import validation
from creche.model.errors import Conflict, InvalidInput, NotFound
from creche.model.reports.as_json import as_json
from creche.model.reports.board import span
from creche.model.text import clip
from creche.model.typed_answers import answer_hint, parse_answer
from creche.model.waits import Question
from creche.storage import signals
from creche.storage.db.ledger import Source
from creche.storage.tasks import list_lines, queries

#: Characters of a prompt.
_PROMPT = 2000
#: The most questions that an error lists.
_LISTED = 10


def questions(
    token: str | None = None, /, *, limit: int | None = None, json: bool = False, cli: Cli
) -> None:
    """List the open questions, oldest first, and how to answer each.

    Args:
        token: A task's id, short id or run id, or a session key for its newest task. The default
            is every task.
        limit: The most to list. The default is all.
        json: Print JSON, with whole prompts and schemas.
    """
    now, most = cli.now(), checked_limit(limit) or -1

    def query(db: Source) -> list[tuple[Question, list_lines.TaskLine | None]]:
        task_id = None if token is None else task_named(db, token).task_id
        asked = signals.questions(db, now, task_id=task_id, limit=most)
        return [(question, list_lines.by_id(db, question.task_id)) for question in asked]

    found = cli.read(query)
    if json:
        say_json({"count": len(found), "questions": [as_json(question) for question, _ in found]})
        return
    say(f"Open questions: {len(found)}")
    for question, task in found:
        title = plain(clip(task.title, 80)) if task else ""
        say("", f"task: {question.task_id[-8:]} {title}", *lines_of(question, now))


async def answer(question: str | None = None, /, *value: str, cli: Cli) -> None:
    """Answer one question or, with no arguments, list those that are open.

    Args:
        question: A question's id or short id. A task's token will do if it has asked no other.
        value: By the question's type: yes or no, a number, a choice, plain text, or JSON.
    """
    if question is None:
        questions(cli=cli)
        return
    asked = cli.read(lambda db: _question_named(db, cli.now(), question))
    if not value:
        raise InvalidInput(f"give the answer too: {_command(asked)}")
    chosen = parse_answer(" ".join(value), asked)
    async with cli.open_host() as host:
        await host.answer(asked.id, chosen, via=VIA)
    about = plain(clip(asked.prompt or asked.name, 80))
    say(f'Answered {excerpt(chosen)} to "{about}" (task {asked.task_id[-8:]}).')


def lines_of(question: Question, now: int) -> Iterator[str]:
    """A question, and the command that answers it."""
    if question.prompt:
        cut = " (--json has the rest)" if len(question.prompt) > _PROMPT else ""
        yield f"question: {plain(clip(question.prompt, _PROMPT))}{cut}"
    left = "" if question.deadline is None else f", times out in {span(question.deadline - now)}"
    yield f"signal: {plain(question.name)}, asked {span(now - question.asked_at)} ago{left}"
    yield f"answer: {plain(_command(question))}"


def _command(question: Question) -> str:
    return f"creche answer {shlex.quote(_name(question))} {answer_hint(question)}"


def _name(question: Question) -> str:
    # Some ids end with their task's id: those of a retry, and from a ledger of format 1. Their
    # short forms are all alike, so print them whole.
    return question.id if question.task_id.endswith(question.short_id) else question.short_id


def _question_named(db: Source, now: int, typed: str) -> Question:
    token = validation.name(typed, "the question")
    if (task := queries.find(db, token)) is None:
        with contextlib.suppress(NotFound):
            return signals.by_id(db, now, token, None)
        raise NotFound(f"Question not found: {token}. Run `creche questions` to see what is open.")
    namesake = None
    with contextlib.suppress(NotFound, Conflict, InvalidInput):
        namesake = signals.by_id(db, now, token, None)
    if namesake is not None and namesake.task_id != task.task_id:
        raise InvalidInput(f"{token} names both a task and another's question; use a whole id")
    asked = signals.questions(db, now, task_id=task.task_id, limit=_LISTED)
    if not asked:
        raise Conflict(f"task {task.short_id} has no open question; see `creche questions`")
    # A task's token will do only if the task has asked just once. Otherwise, running the same
    # command again could answer a later question that the user has never seen.
    if queries.signal_waits_begun(db, token, task) == 1:
        return asked[0]
    listed = "; ".join(f'{_name(q)} "{clip(q.prompt or q.name, 80)}"' for q in asked)
    raise Conflict(f"{token} has asked more than one question, so name one by its id: {listed}")
