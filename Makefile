PYTHON ?= python3

.PHONY: demo test lint docs

demo: .venv-demo/installed
	@rm -rf runs/demo
	.venv-demo/bin/olympus-obs run --dir runs/demo/plain docs/examples/plain.py
	@echo
	.venv-demo/bin/python docs/examples/digits.py --run runs/demo/digits --epochs 10
	@echo
	.venv-demo/bin/olympus-obs sweep --dir runs/demo/sweep --minimize validation_loss --jobs 2 \
	    --vary lr=0.001,0.005,0.02,0.1 docs/examples/plain.py
	@echo
	.venv-demo/bin/olympus-obs report runs/demo/sweep --output runs/demo/report.html
	@echo "Open file://$(CURDIR)/runs/demo/report.html"

test: .venv-dev/installed
	.venv-dev/bin/python -m compileall -q olympus_obs
	.venv-dev/bin/python -m pytest -q -n auto --maxprocesses 4

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

docs: .venv-docs/installed
	NO_MKDOCS_2_WARNING=1 .venv-docs/bin/mkdocs build
	@echo "To read and search it: $(PYTHON) -m http.server -b 127.0.0.1 -d build/site"

# Without the package itself, which would bring torch.
.venv-docs/installed: requirements-docs.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	touch $@

.PRECIOUS: .venv-%/installed
.venv-%/installed: requirements-%.txt requirements-demo.txt setup.cfg
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check -r $< -e .
	touch $@
