PYTHON ?= python3
BIN := .venv/bin
# The tests start many programs, and each would compile creche again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench coverage demo test test-outside lint mcp-client npm-agent real-agents soak

demo: .venv/base
	$(BIN)/python examples/restart.py

# Many tests wait for other processes, so there are more workers than a small machine has cores.
PYTEST := pytest -n 4 --dist worksteal
# These need a Temporal server, a browser or Node.js.
OUTSIDE := $(wildcard tests/integrations/test_temporal*.py) tests/browser \
	tests/integrations/test_mcp_typescript.py tests/runtimes/test_acp_real_agents.py

test: .venv/ready
	$(BIN)/$(PYTEST) $(addprefix --ignore=,$(OUTSIDE))

test-outside: .venv/ready
	$(BIN)/$(PYTEST) $(OUTSIDE)

# For example: make soak SOAK="--seeds 500 --first 20000 --kills 0"
soak: .venv/ready
	PYTHONPATH=tests/simulation $(BIN)/python -m proof.soak $(SOAK)

coverage: .venv/ready
	$(BIN)/coverage erase
	$(BIN)/coverage run -m $(PYTEST)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

bench: .venv/ready
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[bench]"
	$(BIN)/python benchmarks/run.py --chart docs/performance.svg

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A second ACP agent for the tests. Later major versions of the package leave it out.
npm-agent:
	npm install --prefix tests/support/agents --no-save --no-package-lock --ignore-scripts \
		--no-audit --no-fund @agentclientprotocol/sdk@1.4.0

# The TypeScript SDK's client, which the MCP server is tested with.
mcp-client:
	npm install --prefix tests/support/mcp_client --no-save --no-package-lock --ignore-scripts \
		--no-audit --no-fund @modelcontextprotocol/client@2.6.0

# Codex, Claude and Gemini, for tests that take minutes. They need Node.js 22.
real-agents:
	npm install --prefix tests/support/agents/real --no-save --no-package-lock --ignore-scripts \
		--no-audit --no-fund @agentclientprotocol/codex-acp@2.14.1 \
		@agentclientprotocol/claude-agent-acp@0.117.1 @google/gemini-cli@0.72.0

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
