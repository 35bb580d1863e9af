# `make demo` and `make test` do all their own set-up. They need Python 3.11 or later.
PYTHON ?= python3
UV := .venv-uv/bin/uv
PINS = requirements/constraints.txt
CPU_PINS := requirements/constraints-vllm-cpu.txt
INSTALL = $(UV) pip install --quiet --compile-bytecode --constraint $(PINS)
COMPILE := $(UV) pip compile --quiet --no-header --no-annotate --no-emit-package setuptools pyproject.toml
VLLM_CPU := --group vllm-cpu --override requirements/vllm-cpu-overrides.txt
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')
DEPENDENCIES := pyproject.toml $(wildcard requirements/*)
BENCH_VENV := $(if $(filter 0,$(HAS_GPU)),.venv-test,.venv-gpu)
JOBS ?= 2
CODING_CLIS := @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.4
PYTHON_3_12 ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12*/bin/python) 3.12)
TESTED_EXTRAS := vision,tensorboard,wandb,mlflow,reasoning-gym,openenv,s3
# The simulated card takes the place of a GPU, so any real one is hidden.
CARD_TESTS := CUDA_VISIBLE_DEVICES= .venv-card/bin/pytest
ON_CARD := (card or also_on_card)
# ARGS may select tests of one environment only. pytest exits with 5 when it ran none.
NONE_IS_FINE = $(if $(ARGS),|| test $$? -eq 5)

.PHONY: demo test test-card test-quick test-long test-gpu test-image chaos bench lint format stubs reference pins

demo: .venv/ready
	.venv/bin/baton train examples/arithmetic.yaml $(ARGS)

test test-long: export PATH := $(CURDIR)/.venv-tools/bin:$(PATH)
test: .venv-test/ready .venv-card/ready .venv-tools
	.venv-test/bin/pytest --numprocesses $(JOBS) -m "not long" $(ARGS) $(NONE_IS_FINE)
	$(CARD_TESTS) --numprocesses $(JOBS) -m "$(ON_CARD) and not long" $(ARGS) $(NONE_IS_FINE)

test-card: .venv-card/ready
	$(CARD_TESTS) --numprocesses $(JOBS) -m "$(ON_CARD) and not long" $(ARGS)

# One at a time, because some look at every process and shared-memory file of the machine.
test-long: .venv-test/ready .venv-card/ready .venv-tools .venv-harnesses/ready .venv-verifiers/ready
	.venv-test/bin/pytest -m long $(ARGS) $(NONE_IS_FINE)
	$(CARD_TESTS) -m "$(ON_CARD) and long" $(ARGS) $(NONE_IS_FINE)

test-quick: .venv-test/ready
	.venv-test/bin/pytest -m "not (slow or long or vllm)" $(ARGS)

ifeq ($(HAS_GPU),0)
test-gpu:
	@echo "skipped: nvidia-smi lists no GPU, and these tests need NCCL and vLLM's CUDA build"
else
# The first four use what a run uses: bfloat16, CUDA graphs and flash attention. The rest compare exactly, in float32.
test-gpu: .venv-gpu/ready
	.venv-gpu/bin/pytest tests/device
	.venv-gpu/bin/baton doctor
	.venv-gpu/bin/baton doctor serve colocate=true
	$(if $(filter 1,$(HAS_GPU)),,.venv-gpu/bin/baton doctor serve update.transport=nccl)
	.venv-gpu/bin/pytest tests/trainer tests/rollout tests/fleet tests/launcher/test_train.py $(ARGS)
endif

# It needs root and debootstrap, and no container engine.
test-image:
	$(PYTHON) -B -m tests.image $(ARGS)

chaos: .venv-test/ready
	.venv-test/bin/python -m tests.fleet.chaos $(ARGS)

ifeq ($(HAS_GPU),0)
bench: PINS = $(CPU_PINS)
endif
bench: $(BENCH_VENV)/ready
	$(INSTALL) --python $(BENCH_VENV) --group bench
	$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

lint: export PATH := $(CURDIR)/.venv-test/bin:$(PATH)
lint: .venv-test/ready
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	scripts/stubs.sh --check

format: .venv-test/ready
	.venv-test/bin/ruff check --fix-only .
	.venv-test/bin/ruff format .

stubs: export PATH := $(CURDIR)/.venv-test/bin:$(PATH)
stubs: .venv-test/ready
	scripts/stubs.sh

reference: .venv-test/ready
	.venv-test/bin/python scripts/reference.py

# The image's pins, with the official vLLM, and the older ones that its CPU build needs.
pins: | $(UV)
	$(COMPILE) --all-extras --group test --group lint --output-file $(PINS) $(ARGS)
	$(COMPILE) --extra $(TESTED_EXTRAS),cluster --group test --group lint $(VLLM_CPU) --output-file $(CPU_PINS) $(ARGS)

# Programs that some tests drive. Where one is missing its tests are skipped, except in CI.
.venv-tools:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge docker-compose grpcurl minio-server prometheus; fi

# Other projects' agents, for compatibility tests. Their requirements conflict with vLLM's, and Harbor needs Python 3.12.
.venv-harnesses/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .venv-uv/bin/python $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --group harnesses
	npm install --silent --no-audit --no-fund --no-save --prefix $(@D) $(CODING_CLIS)
	@touch $@

.venv-verifiers/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON_3_12) $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --group verifiers
	@touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet --constraint $(PINS) uv

ifeq ($(HAS_GPU),0)
.venv/ready: PACKAGES = --editable .
else
.venv/ready: PACKAGES = --editable '.[vllm]'
endif
.venv-gpu/ready .venv-card/ready: PACKAGES = --editable '.[vllm,$(TESTED_EXTRAS)]' --group test
.venv-test/ready: PINS = $(CPU_PINS)
.venv-test/ready: PACKAGES = --editable '.[$(TESTED_EXTRAS)]' --group test --group lint $(VLLM_CPU)

%/ready: $(DEPENDENCIES) | $(UV)
	$(UV) venv --quiet --allow-existing --python .venv-uv/bin/python $*
	$(INSTALL) --python $* $(PACKAGES)
	@touch $@
