PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo lint test test-fast test-slow test-timm

demo: .venv/.train
	$(BIN)/python examples/demo.py $(if $(DATA),"$(DATA)")

# The linters run concurrently with pytest, because mypy is slow with a cold cache.
test: .venv/.dev
	$(MAKE) --jobs 2 --keep-going lint test-fast

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-fast: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

# Full installs and demos, other libraries as clients, torch.compile, and the largest models.
test-slow: .venv/.dev-slow
	$(BIN)/pytest -m slow

# Runs timm's model tests, from the source of the installed release, on pestzoo's models.
TIMM_SOURCE := .venv/timm-source
test-timm: .venv/.dev-slow
	rm -rf $(TIMM_SOURCE)
	$(BIN)/pip download --no-deps --no-binary timm -d $(TIMM_SOURCE) "$$($(BIN)/pip freeze | grep '^timm==')"
	tar -xzf $(TIMM_SOURCE)/*.tar.gz -C $(TIMM_SOURCE) --strip-components=1 --exclude='*/timm'
	$(BIN)/python -m pytest -p tests.timm_plugin -ra --import-mode=importlib $(TIMM_SOURCE)/tests/test_models.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp file per extra, so that a change to pyproject.toml triggers a reinstall.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
