"""The import graph of the whole project: layers run one way, and no module is in a circle."""

import ast
import collections
import functools
import graphlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
#: Each may import itself and those before it.
LAYERS = ("model", "storage", "actors", "supervisors")

#: The imports that close a circle and may stay: importer, imported.
EXCEPTIONS = {
    # `TaskFailed` carries a record, and the parts of a record raise `InvalidInput`.
    ("model.errors", "model.task"),
    # A transaction tells the lanes of each change, and the lanes start tasks in a transaction.
    ("storage.db.transaction", "storage.lanes"),
    # Each of these calls the other.
    ("testing.machine.process", "testing.machine.world"),
}


def sources():
    """Each module's file, by its name without the leading ``creche.``."""
    files = [
        *(p for name in ("storage", "actors", "supervisors") for p in (ROOT / name).rglob("*.py")),
        *(
            path
            for entry in (ROOT / "creche").iterdir()
            if not entry.is_symlink()
            for path in (entry.rglob("*.py") if entry.is_dir() else [entry])
            if path.suffix == ".py"
        ),
    ]
    dropped = ("creche", "__init__")
    return {
        ".".join(p for p in path.relative_to(ROOT).with_suffix("").parts if p not in dropped): path
        for path in files
    }


def imported(source, modules):
    """The modules that ``source`` imports: at the top, in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "write imports in full"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name.removeprefix("creche.") in modules else node.module


@functools.cache
def imports():
    modules = sources()
    return {name: set(imported(path.read_text(), modules)) for name, path in modules.items()}


def graph():
    """What each module imports of creche. The package itself, the public API, is ``""``."""
    return {
        module: {name.partition(".")[2] for name in names if name.partition(".")[0] == "creche"}
        for module, names in imports().items()
    }


def top_of(module):
    return module.partition(".")[0]


def circle_in(edges):
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def used_by(folder):
    return {name for module, names in graph().items() if top_of(module) == folder for name in names}


def test_no_module_is_in_an_import_circle():
    edges = {
        module: {name for name in names if (module, name) not in EXCEPTIONS}
        for module, names in graph().items()
    }
    assert circle_in(edges) is None


def test_a_circle_under_type_checking_is_found():
    modules = {"a": "from creche import b", "b": "if TYPE_CHECKING:\n    from creche.a import A"}
    edges = {f"creche.{name}": set(imported(source, modules)) for name, source in modules.items()}
    assert circle_in(edges) == "creche.a imports creche.b imports creche.a"


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(layer):
    used = set(map(top_of, used_by(layer)))
    assert layer in used
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_integrations_import_only_the_public_api():
    assert set(map(top_of, used_by("integrations"))) - {"aio"} == {"", "integrations"}


@pytest.mark.parametrize(
    ("layer", "barred"), [("model", {"trio", "asyncio", "apsw", "time"}), ("storage", {"trio"})]
)
def test_the_lower_layers_stay_pure(layer, barred):
    used = {name for module in imports() if top_of(module) == layer for name in imports()[module]}
    assert not barred & set(map(top_of, used))


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, path in sorted(sources().items()):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    shared = {name: modules for name, modules in homes.items() if len(modules) > 1}
    # Both are public, and the first stands in for the class of that name in OpenAI's SDK.
    assert shared == {"Runner": ["integrations.openai_agents.runner", "supervisors.remote_runner"]}


def test_the_core_imports_only_libraries_that_it_declares():
    """One that is imported in a function fails only there, and only on a clean install."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # `creche mcp` needs its extra, and only type checkers import typing_extensions.
    optional = [*project["optional-dependencies"]["mcp"], "typing_extensions"]
    required = [*project["dependencies"], *optional]
    declared = {re.split("[^\\w-]", line)[0].replace("-", "_") for line in required}
    core = (*LAYERS, "cli")
    used = {
        name.partition(".")[0]
        for module, names in imports().items()
        if module.partition(".")[0] in core
        for name in names
    }
    assert used - declared - sys.stdlib_module_names - {"creche"} == set()
