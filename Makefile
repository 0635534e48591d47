# Each target first installs what it lacks, into .venv and .vulkan, and says so.
# DRIVER=system uses the machine's own Vulkan driver even when that is a software one.

PYTHON ?= python3
DRIVER ?= auto
TOOLS := $(PYTHON) scripts/with_tools.py
GPU := $(TOOLS) --driver $(DRIVER)

.PHONY: demo test test-models drivers platforms fuzz soak conformance models examples lint format shaders runner check-install
.PHONY: native test-native fuzz-native

demo: ## export a small model, run it, and compare it with PyTorch
	@$(GPU) python examples/demo.py

test: ## run the tests; PYTEST_ARGS passes options on
	@OMP_NUM_THREADS=1 $(GPU) --validation --compiler pytest -n 2 --dist worksteal -m 'not whole_model' $(PYTEST_ARGS)

test-models: ## run the tests of whole models, and of what other libraries quantize or lower
	@$(MAKE) --no-print-directory test PYTEST_ARGS='-m whole_model $(PYTEST_ARGS)'

conformance: ## run ExecuTorch's operator suite; CONFORMANCE_ARGS passes a pattern, --jobs or --resume
	@OMP_NUM_THREADS=1 $(GPU) python scripts/conformance.py $(CONFORMANCE_ARGS)

models: ## check whole models against PyTorch, after downloading about 1 GB; MODELS picks some
	@$(GPU) python -m scripts.models $(MODELS)

examples: ## run the examples, and the manual's code that downloads
	@$(GPU) --validation --compiler pytest --downloads tests/check_*.py tests/test_docs.py

fuzz: ## run 20,000 damaged files; FUZZ_ARGS passes --cases or --first
	@$(GPU) --validation python -m scripts.stress.fuzz $(FUZZ_ARGS)

soak: ## fail every Vulkan call in turn, then check long runs and threads
	@$(GPU) --validation pytest tests/vk/test_faults.py --every-call
	@$(GPU) python -m scripts.stress.soak

drivers: ## compile for nine GPUs with their vendors' compilers; DRIVERS_ARGS passes --quick or names
	@$(TOOLS) --compiler python -m scripts.drivers $(DRIVERS_ARGS)

platforms: ## run on SwiftShader, Windows and Arm; PLATFORMS_ARGS passes --quick or names
	@$(TOOLS) python -m scripts.platforms $(PLATFORMS_ARGS)

lint: ## check style, types and the order of imports
	@$(TOOLS) ruff check
	@$(TOOLS) ruff format --check
	@$(TOOLS) mypy
	@$(TOOLS) lint-imports --no-logo

format: ## mend what `make lint` can mend by itself
	@$(TOOLS) ruff check --fix-only
	@$(TOOLS) ruff format

shaders: ## compile the shaders whose sources changed
	@$(TOOLS) --glslc python vkdelegate/glsl/build.py

native: ## build the C library, ExecuTorch's backend and vkdelegate-run into build/native
	@$(TOOLS) --compiler --native python -m scripts.native release

test-native: ## lint the C++, and test it under sanitizers; PYTEST_ARGS passes options on
	@OMP_NUM_THREADS=1 $(GPU) --validation --compiler --native --clang python -m scripts.native test $(PYTEST_ARGS)

fuzz-native: ## fuzz the C++ reader for 20 minutes; FUZZ_ARGS passes options to libFuzzer
	@$(TOOLS) --compiler --native --clang python -m scripts.native fuzz $(FUZZ_ARGS)

runner: ## build dist/vkdelegate: the whole command, with its Python, in one executable
	@$(PYTHON) scripts/build_runner.py

check-install: ## install from a wheel and from a git URL, then export and run with each
	@$(GPU) python scripts/check_install.py
