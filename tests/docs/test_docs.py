"""The manual's programs run, and its links lead somewhere."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import creche
import creche.aio
import creche.testing
from creche.supervisors.acp.client import AgentOptions
from creche.supervisors.host import HostOptions
from creche.supervisors.spawn import SpawnOptions

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# A fragment is fenced as ``py``, and a whole program as ``python``.
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_in_the_manual_runs_cleanly(code, tmp_path):
    (tmp_path / "program.py").write_text(code)
    command = [sys.executable, "-W", "error", "program.py"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, "")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def named_in(page, *sections):
    """The words in the code spans of a page, or of some of its sections."""
    text = (ROOT / "docs" / page).read_text()
    if sections:
        parts = dict(part.split("\n", 1) for part in text.split("\n## "))
        text = "".join(parts[section] for section in sections)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def test_the_reference_names_every_export():
    assert set(creche.__all__) - named_in("api.md") == set()
    assert set(creche.aio.__all__) - named_in("api.md", "asyncio") == set()
    assert set(creche.testing.__all__) - named_in("api.md", "Testing") == set()


def test_the_reference_names_every_export_of_the_integrations():
    folder = ROOT / "creche" / "integrations"
    named = named_in("api.md", "Integrations")
    for source in [*folder.glob("[!_]*.py"), *folder.glob("[!_]*/__init__.py")]:
        # Read and not imported, since the frameworks take seconds to import.
        [exports] = re.findall(r"^__all__ = (\[.*?\])", source.read_text(), re.S | re.M)
        assert set(ast.literal_eval(exports)) - named == set(), source


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        *((name, ["Host and Session"]) for name in ("Host", "Session")),
        *((name, ["Host and Session", "Clients"]) for name in ("Client", "AsyncClient")),
        *((name, ["Handles"]) for name in ("TaskHandle", "FlowHandle")),
        *((name, ["Remote lanes"]) for name in ("Remote", "Runner", "Link")),
        *((name, ["Remote lanes"]) for name in ("Assignment", "Attempt", "AttemptEnd")),
        *((name, ["Plugins"]) for name in ("Backing", "Sessions", "Lifecycle", "Tracer")),
        *((name, ["Records"]) for name in ("StepRecord", "Question", "TaskEvent")),
        ("Context", ["Inside a task"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reference_names_every_public_member(name, sections):
    members = {member for member in dir(getattr(creche, name)) if not member.startswith("_")}
    assert members - named_in("api.md", *sections) == set()


def test_the_reference_names_every_option():
    assert HostOptions.__optional_keys__ - named_in("api.md", "open_host") == set()
    assert SpawnOptions.__optional_keys__ - named_in("api.md", "Host and Session") == set()
    assert AgentOptions.__optional_keys__ - named_in("api.md", "Inside a task") == set()
    for function in (creche.task, creche.run_command, creche.ask_permission):
        assert inspect.signature(function).parameters.keys() - named_in("api.md") == set()


def test_the_operations_page_names_every_setting():
    assert attrs.fields_dict(creche.Settings).keys() - named_in("operations.md") == set()


def test_the_agent_in_the_readme_runs(tmp_path):
    [program] = re.findall(r"^```py\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    offline = re.sub(r'Agent\("[^"]*"', 'Agent("test"', program)
    (tmp_path / "agent.py").write_text(offline)
    said = subprocess.check_output([sys.executable, "agent.py"], cwd=tmp_path, timeout=120)
    assert said == b"success (no tool calls)\n"


def test_the_readme_shows_the_quickstart():
    quickstart = (ROOT / "examples" / "quickstart.py").read_text()
    assert len(quickstart.splitlines()) <= 20
    assert quickstart in re.sub(r"  # .*", "", (ROOT / "README.md").read_text())


@pytest.mark.parametrize("by_hand", [True, False])
def test_the_reader_of_the_tutorial_kills_the_host_and_gets_the_result(tmp_path, by_hand):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    [program, approve] = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    (tmp_path / "host.py").write_text(program.replace("sleep(1)", "sleep(0)"))
    (tmp_path / "stuck.py").write_text(program.replace("sleep(1)", "sleep(3600 * (number > 2))"))

    def python(*argv):
        return subprocess.check_output([sys.executable, *argv], cwd=tmp_path, text=True, timeout=60)

    with subprocess.Popen(
        [sys.executable, "stuck.py"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as host:
        said = [host.stdout.readline() for _ in range(2)]
        host.kill()
    assert said[-1] == b"wrote chapter 2\n"
    resumed = python("host.py")
    assert "chapter 1" not in resumed
    assert resumed.endswith('signal "publish"). Publish Nurseries?\n')
    if by_hand:
        answer = ["-m", "creche", "--state-dir", "state", "answer"]
        [question] = re.findall(r"answer: creche answer (\w+) yes\|no", python(*answer))
        assert python(*answer, question, "yes").startswith('Answered true to "Publish Nurseries?"')
    else:
        assert python("-c", approve) == "Publish Nurseries?\n"
    assert python("host.py") == "Background task done: Book. Published Nurseries, in 6 chapters.\n"
