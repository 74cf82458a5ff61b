PYTHON ?= python3

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/olympus-obs run --dir runs/plain docs/examples/plain.py
	.venv-demo/bin/python docs/examples/digits.py --fresh

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest -q -n auto --maxprocesses 4

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

.PRECIOUS: .venv-%/installed
.venv-%/installed: requirements-%.txt requirements-demo.txt setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check -r $< -e .
	touch $@
