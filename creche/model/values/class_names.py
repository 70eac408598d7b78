"""The names that tags give to classes, and the search for the class that one means.

A name comes from the ledger, so the search treats it as untrusted. It reads namespaces without
calling any ``__getattr__``. The one thing that it may import is a submodule of a package that
is loaded already, if that submodule's source defines the class: SDKs load their types lazily.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from creche.model.values.annotations import is_namedtuple, is_record
from creche.model.values.custom_types import own_form
from creche.model.values.json_text import Refusal
from creche.model.values.pydantic_models import is_model, origin_of

_MAIN = "__main__/"


def _main_name() -> str:
    """The name that the running program would have if it were imported."""
    main = sys.modules.get("__main__")
    spec = getattr(main, "__spec__", None)
    if spec:
        return str(spec.name)
    return os.path.splitext(os.path.basename(getattr(main, "__file__", "")))[0]


def class_name(cls: type) -> str:
    module = origin_of(cls).__module__  # Page[int] has the module that first subscripted Page.
    return f"{_MAIN + _main_name() if module == '__main__' else module}:{cls.__qualname__}"


def by_name(classes: Iterable[type]) -> dict[str, type]:
    """The classes that a tag can name."""
    return {class_name(cls): cls for cls in classes if _rebuildable(cls)}


def _rebuildable(cls: Any) -> bool:
    # isinstance would ask a lazy proxy for its __class__, which runs its code.
    return issubclass(type(cls), type) and bool(
        is_model(cls)
        or is_record(cls)
        or issubclass(cls, Enum)
        or is_namedtuple(cls)
        or own_form(cls)
    )


def _import_if_it_defines(module: str, name: str) -> None:
    parts = module.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        return
    loaded = next((n for n in range(len(parts), 0, -1) if ".".join(parts[:n]) in sys.modules), 0)
    package = sys.modules.get(".".join(parts[:loaded]))
    # A namespace package has no file, and its members are packages in their own right.
    if loaded == len(parts) or not inspect.getattr_static(package, "__file__", None):
        return
    with contextlib.suppress(Exception):  # The class is then reported as missing.
        path = inspect.getattr_static(package, "__path__")
        for part in parts[loaded:]:
            spec: Any = PathFinder.find_spec(part, list(path))
            path = spec.submodule_search_locations
        if re.search(rf"^\s*class {re.escape(name)}\b", spec.loader.get_source(part), re.M):
            importlib.import_module(module)


def in_modules(module: str, qualname: str) -> Iterator[Any]:
    # One file may be the program in one process, and a module that is imported in another.
    imported = module.removeprefix(_MAIN)
    main = ["__main__"] if imported == _main_name() else []
    if module == imported and not main and module not in sys.modules:
        _import_if_it_defines(module, qualname.partition(".")[0])
    for name in [module, *main] if module == imported else [*main, imported]:
        found: Any = sys.modules.get(name)
        for part in qualname.split("."):
            if type(found) is ModuleType:  # the same, in a tenth of the time
                found = vars(found).get(part)
            else:
                found = inspect.getattr_static(found, part, None)
        yield found


def living(name: str, base: type) -> Iterator[type]:
    """The classes of this name that exist now, the newest first, wherever they were defined."""
    qualname = name.partition(":")[2]
    level: list[type] = [base]
    subclasses: Any = type.__subclasses__
    while level := [cls for parent in level for cls in reversed(subclasses(parent))]:
        level = list({id(cls): cls for cls in level}.values())
        yield from (c for c in level if c.__qualname__ == qualname and class_name(c) == name)


def find_class(name: str, expected: Iterable[type]) -> type:
    """The class that `class_name` gave this name. ``expected`` are those of the annotation."""
    module, _, qualname = name.partition(":")
    alike = [cls for cls in expected if cls.__qualname__ == qualname]

    def candidates() -> Iterator[Any]:
        yield from (cls for cls in alike if class_name(cls) == name)
        if "[" in qualname:  # A generic model, which this process may not have subscripted.
            origin = find_class(name.partition("[")[0], expected)
            yield from (*alike, *living(name, origin), origin)
        yield from in_modules(module, qualname)
        yield from alike  # It has moved.
        yield from living(name, object)  # It is defined in a function.

    for cls in candidates():
        if _rebuildable(cls):
            return cls  # type: ignore[no-any-return]
    raise Refusal(
        f"it holds a {qualname[:100]!r} of the module {module.removeprefix(_MAIN)[:100]!r}, and"
        " this process has no such record or enum; define the class at the top level of that"
        " module, and import the module before the host opens"
    )
