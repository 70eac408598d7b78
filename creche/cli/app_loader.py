"""Load the operator's own tasks, for the commands that take ``--app``."""

import contextlib
import inspect
import os
import pkgutil
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from creche.cli.terminal import warn
from creche.model.errors import CrecheError, InvalidInput
from creche.supervisors.definitions import Definition
from creche.supervisors.host import HostOptions
from creche.supervisors.host_options import definitions_by_name

_KEYWORDS = {"tasks", "deps", *HostOptions.__optional_keys__}


@contextlib.asynccontextmanager
async def open_app(reference: str) -> AsyncIterator[dict[str, Any]]:
    """The keywords for ``open_host`` that ``--app module:attribute`` stands for.

    The attribute is a list of definitions, a mapping of keywords, or a function that returns
    either, or an async context manager of either. That last lets ``deps`` be opened and closed.
    """
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_ungrouped())
        app = resolve(reference)
        with _blaming(reference):
            if callable(app) and not isinstance(app, Definition):
                app = app()
            if inspect.isawaitable(app):
                app = await app
            if isinstance(app, contextlib.AbstractAsyncContextManager):
                app = await stack.enter_async_context(app)
        keywords = _keywords(app, reference)
        yield keywords | {"tasks": list(definitions_by_name(keywords["tasks"]).values())}


@contextlib.asynccontextmanager
async def open_tasks(reference: str) -> AsyncIterator[dict[str, Any]]:
    """Like `open_app`, for a command that has nothing to do without tasks."""
    async with open_app(reference) as options:
        if not options["tasks"]:
            raise InvalidInput(f"--app {reference} gives no tasks to run")
        yield options


async def stop_on_signals(
    signals: AsyncIterator[int], stop: Callable[..., None], drain: float
) -> None:
    """Stop with a drain at the first signal, and at once at the second."""
    await anext(signals)
    warn("Stopping.")
    stop(drain=drain)
    await anext(signals)
    stop()


def resolve(reference: str, option: str = "--app") -> Any:
    module, _, attribute = (part.strip() for part in reference.partition(":"))
    if not all(name.isidentifier() for name in f"{module}.{attribute}".split(".")):
        raise InvalidInput(
            f"{option} takes module:attribute, as in myhost:tasks; got {reference!r}"
        )
    if module.endswith(".py"):
        raise InvalidInput(f"{option} takes a module, not a file: {module[:-3]}:{attribute}")
    # Import from the working directory, as `python -m` does. It goes last on the path, so that a
    # stray file cannot shadow a library.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with _blaming(reference, option):
        return pkgutil.resolve_name(f"{module}:{attribute}")


@contextlib.contextmanager
def _blaming(reference: str, option: str = "--app") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidInput(
            f"{option} {reference} cannot be loaded: {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _ungrouped() -> Iterator[None]:
    """Take a command's own error out of the groups that the app's nurseries have put around it."""
    try:
        yield
    except BaseExceptionGroup as group:
        lone: BaseException = group
        while isinstance(lone, BaseExceptionGroup) and len(lone.exceptions) == 1:
            lone = lone.exceptions[0]
        if isinstance(lone, CrecheError):
            raise lone from None
        raise


def _keywords(app: object, reference: str) -> dict[str, Any]:
    if isinstance(app, Definition):
        return {"tasks": [app]}
    if isinstance(app, list | tuple):
        return {"tasks": list(app)}
    if not isinstance(app, Mapping):
        raise InvalidInput(
            f"--app {reference} must give a list of definitions, or a mapping of open_host's "
            f"keywords such as tasks and deps, not {type(app).__name__}"
        )
    if unknown := [key for key in app if key not in _KEYWORDS]:
        raise InvalidInput(f"--app {reference} gives {unknown[0]!r}, no keyword of open_host")
    return {"tasks": [], **app}
