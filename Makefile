PYTHON ?= python3
# pyenv runs python3.12 only where a variable or a file selects it.
FLOOR_PYTHON ?= PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
READY := .venv/.installed
# Two workers with a thread each: idle OpenMP threads would spin on the other's core.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n 2
BUILD_INPUTS := pyproject.toml setup.py $(wildcard exl3/*/*/csrc/* fused/*/csrc/* fused/*/*.cpp)

.PHONY: demo test test-slow test-floor test-newest test-vllm test-vllm-quick test-exllamav3 test-tabbyapi plugin-wheel soak lint install
.PHONY: test-deploy test-image test-kubernetes

demo: $(READY)
	$(BIN)/dspark demo

test: $(READY)
	$(PYTEST)

# Kernel compilation for sm_86 and sm_90, every golden case under the interpreter, and installs.
test-slow: $(READY)
	$(PYTEST) -m slow --ignore tests/server $(SLOW_TESTS)

# The default tests and the kernels' compilation, on the oldest versions that we support.
test-floor: BIN := .venv-floor/bin
test-floor: .venv-floor/.installed
	$(PYTEST) -m "not slow or compiles"

test-newest: BIN := .venv-newest/bin
test-newest: .venv-newest/.installed
	$(PYTEST)

# The engine's side as a pure-Python wheel, in dist/. An old build folder would add deleted modules to it.
plugin-wheel:
	rm -rf plugin/build dist/dspark_plugin-*.whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist ./plugin

# That wheel in vLLM's official ones, on the CPU. vLLM gets its own environment, and the sidecar uses ours.
test-vllm: VLLM_TESTS := tests/vllm
test-vllm: .venv-vllm/vllm-0.35
test-vllm-quick: VLLM_TESTS := tests/vllm/test_serve.py
test-vllm test-vllm-quick: $(READY) .venv-vllm/vllm-0.36 plugin-wheel
	DSPARK_VLLM_PYTHON="$(CURDIR)/.venv-vllm/bin/python" $(BIN)/pytest -rP --show-capture=stdout $(VLLM_TESTS)

.venv-vllm/.installed: tests/vllm/requirements.txt constraints.txt
	test -x .venv-vllm/bin/python || $(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	touch $@

# The releases share that environment, and a test picks one by PYTHONPATH.
.venv-vllm/vllm-%: | .venv-vllm/.installed
	rm -rf $@.part
	.venv-vllm/bin/python -m pip install --quiet --no-compile --no-deps --target $@.part vllm==$*.0
	mv $@.part $@

# exllamav3's own generator on the CPU. What it needs beyond our environment goes in a folder beside it.
test-exllamav3: $(READY) .venv-exllamav3/generator
	DSPARK_EXLLAMAV3=cpu PYTHONPATH="$(CURDIR)/.venv-exllamav3/generator" OMP_NUM_THREADS=1 \
		$(BIN)/pytest -rP --show-capture=stdout tests/exllama

# The launcher, with the TabbyAPI checkout that TABBYAPI names.
test-tabbyapi: $(READY) .venv-exllamav3/tabbyapi
	@test -f "$(TABBYAPI)/main.py" || { echo "give a checkout: make test-tabbyapi TABBYAPI=FOLDER" >&2; exit 2; }
	DSPARK_EXLLAMAV3=cpu PYTHONPATH="$(CURDIR)/.venv-exllamav3/tabbyapi" OMP_NUM_THREADS=1 \
		DSPARK_TABBYAPI="$(TABBYAPI)" $(BIN)/pytest tests/exllama/test_tabby.py

.venv-exllamav3/%: tests/exllama/%.txt | $(READY)
	rm -rf $@ $@.part
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --target $@.part --requirement $<
	mv $@.part $@

# The chart as it renders, the Compose file, the alerts and the dashboard's queries.
test-deploy: $(READY) .venv-deploy/files/.installed
	DSPARK_DEPLOY_TOOLS="$(CURDIR)/.venv-deploy/files/bin" $(BIN)/pytest tests/deploy/test_chart.py \
		tests/deploy/test_compose.py tests/deploy/test_promtool.py

# The Containerfiles' steps, each in a new environment. It needs no container engine.
test-image: $(READY)
	$(BIN)/pytest -m slow tests/deploy/test_image.py

# The chart in a real control plane, with real sidecars as its Pods. The target is fetched first: there is no network inside.
test-kubernetes: $(READY) .venv-deploy/cluster/.installed
	$(BIN)/python -c "import huggingface_hub as h; h.snapshot_download('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['*.json', '*.safetensors'])"
	DSPARK_DEPLOY_TOOLS="$(CURDIR)/.venv-deploy/cluster/bin" HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 \
		tests/deploy/isolated.sh $(BIN)/pytest -x -rP tests/deploy/test_kubernetes.py

.venv-deploy/files/.installed: tests/deploy/tools.sh
	$< $(@D) helm=kubernetes-helm=4 docker-compose=docker-compose promtool

.venv-deploy/cluster/.installed: tests/deploy/tools.sh
	$< $(@D) helm=kubernetes-helm=4 kubectl=kubernetes-client=1.34 kube-apiserver=kubernetes-server=1.34 \
		kube-controller-manager=kubernetes-server=1.34 etcd=etcd coredns=coredns bwrap=bubblewrap

# The long fuzz and soak runs.
soak: $(READY)
	$(BIN)/pytest -m slow tests/server

# import-linter and mypy need to see the folders under their installed names, so they run beside a link called dspark.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@links=$$(mktemp -d) && trap 'rm -r "$$links"' EXIT && ln -s "$(CURDIR)" "$$links/dspark" && cd "$$links" && \
		"$(CURDIR)/$(BIN)/lint-imports" "$(CURDIR)/pyproject.toml" --no-cache --no-logo && \
		"$(CURDIR)/$(BIN)/mypy" --config-file "$(CURDIR)/pyproject.toml" --cache-dir "$(CURDIR)/.mypy_cache" \
		$(foreach folder,client drafter engines exl3 fused protocol server tools,-p dspark.$(folder))

install: $(READY)

# $(call environment,PYTHON,CONSTRAINTS). exllamav3 is there for its sources, which tests and benchmarks read.
define environment
	test -x $(@D)/bin/python || $(1) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint $(2) --editable '.[dev]'
	$(@D)/bin/python -m pip install --quiet --no-deps exllamav3==1.7.4
	touch $@
endef

$(READY): constraints.txt $(BUILD_INPUTS)
	$(call environment,$(PYTHON),$<)

.venv-floor/.installed: tests/environments/floor.txt $(BUILD_INPUTS)
	$(call environment,$(FLOOR_PYTHON),$<)

.venv-newest/.installed: tests/environments/newest.txt $(BUILD_INPUTS)
	$(call environment,$(PYTHON),$<)
