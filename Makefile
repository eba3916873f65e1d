PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
# Two workers with a thread each: idle OpenMP threads would spin on the other's core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

.PHONY: demo test test-slow test-vllm soak lint install

demo: $(READY)
	$(BIN)/dspark demo

test: $(READY)
	$(PYTEST)

# Kernel compilation for sm_86 and sm_90, every golden case under the interpreter, and installs.
test-slow: $(READY)
	$(PYTEST) -m slow --ignore tests/server $(SLOW_TESTS)

# The plugin in vLLM's official wheel, on the CPU. vLLM gets its own environment, and the sidecar uses ours.
test-vllm: $(READY) .venv-vllm/.installed
	tests/vllm/install .venv-vllm/bin/python
	DSPARK_VLLM_PYTHON="$(CURDIR)/.venv-vllm/bin/python" $(BIN)/pytest -rP --show-capture=stdout tests/vllm

.venv-vllm/.installed: tests/vllm/requirements.txt constraints.txt
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	.venv-vllm/bin/python -m pip install --quiet --no-compile --no-deps vllm==0.35.0
	touch $@

# The long fuzz and soak runs.
soak: $(READY)
	$(BIN)/pytest -m slow tests/server

# mypy needs to see the folders under their installed names, so it runs beside a link called dspark.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/dspark" && cd "$$links" && \
		"$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" \
		$(foreach folder,client drafter engines exl3 fused protocol server tools,-p dspark.$(folder))

install: $(READY)

$(READY): pyproject.toml setup.py constraints.txt $(wildcard exl3/_native/csrc/* fused/_native/*.cpp fused/_native/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --quiet --no-deps exllamav3==1.6.5  # its sources, for tests and benchmarks
	touch $@
