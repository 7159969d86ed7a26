# Every target makes the virtual environment it needs. Pass options with ARGS, for example
#   make test ARGS="-k lstm"        make bench ARGS="--model llama --ranks 4"
PYTHON ?= python3
ARGS ?=

EXTRAS_demo = example
EXTRAS_dev = test,lint
EXTRAS_bench = bench

.PHONY: demo test test-gpu kill-test preemption-test optimizer-test lint bench bench-more bench-long bench-experts \
	bench-context timeline longest-sequence deepspeed-parity package-check lowest-test \
	post-training-check

demo: .venv-demo/installed
	.venv-demo/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
		examples/finetune.py $(ARGS)

# Many tests start programs, which bytecode spares a compilation, and many wait for a timeout.
test: .venv-dev/installed
	PYTHONDONTWRITEBYTECODE= .venv-dev/bin/pytest --numprocesses 3 --dist loadfile $(ARGS)

# With PYTHON=..., it uses that interpreter as it is and installs nothing.
OWN_VENV = $(filter file,$(origin PYTHON))
test-gpu: $(if $(OWN_VENV),.venv-dev/installed)
	PYTHONPATH=src $(if $(OWN_VENV),.venv-dev/bin/python,$(PYTHON)) -m pytest --gpu \
		--continue-on-collection-errors $(ARGS)

kill-test: .venv-dev/installed
	SHARDWISE_KILLS=100 .venv-dev/bin/pytest --timeout 0 tests/checkpoint/test_kills.py \
		tests/checkpoint/test_writers.py $(ARGS)

preemption-test: .venv-dev/installed
	SHARDWISE_SIGTERMS=50 .venv-dev/bin/pytest --timeout 0 tests/examples/test_preemption.py $(ARGS)

optimizer-test: .venv-dev/installed
	SHARDWISE_ALL_OPTIMIZERS=1 .venv-dev/bin/pytest -s tests/checkpoint/test_all_optimizers.py $(ARGS)

# With TORCH=lowest, torch too is at its lower bound.
LOWEST = .venv-lowest$(if $(filter lowest,$(TORCH)),-torch)
lowest-test: $(LOWEST)/installed
	$(LOWEST)/bin/pytest $(or $(ARGS),--numprocesses 2 --dist loadfile tests/integrations tests/examples)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check
	.venv-dev/bin/ruff format --check
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

ROUNDS ?= 1
TRAIN = .venv-bench/bin/python -m benchmarks.training --rounds $(ROUNDS)
IN_TURN = $(TRAIN) --in-turn
RIVALS = --engines fsdp2 stage3 stage3-gloo ddp
TWO_RANKS = .venv-bench/bin/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m

# The jobs of one line are alive together, and take up to 20 GiB.
bench: .venv-bench/installed
ifeq ($(ARGS),)
	$(IN_TURN) --steps 10 $(RIVALS)
	$(IN_TURN) --engines deepspeed3 stage3 stage3-gloo one-process
	$(IN_TURN) --tokens 1024 --steps 3 --engines fsdp2 stage3
	$(IN_TURN) --model many --steps 40 --engines ddp stage2 stage3
	$(IN_TURN) --model llama8 --tokens 256 --steps 15 \
		--engines dtensor tensor-stage2 one-process-one-batch
else
	$(TRAIN) $(ARGS)
endif

bench-more: .venv-bench/installed
	$(IN_TURN) --tuned-allocator --engines fsdp2 stage3 stage3-gloo
	$(IN_TURN) --model llama $(RIVALS)
	$(IN_TURN) --model bert $(RIVALS)
	$(IN_TURN) --bf16 $(RIVALS)
	$(TWO_RANKS) benchmarks.traffic
	$(TWO_RANKS) benchmarks.watchdog
	$(TWO_RANKS) benchmarks.checkpoint
	.venv-bench/bin/python benchmarks/update.py

bench-long: .venv-dev/installed
	.venv-dev/bin/python -m benchmarks.training --model long --tokens 4096 --in-turn \
		--warm-up 1 --steps 5 $(ARGS)

bench-experts: .venv-dev/installed
	.venv-dev/bin/python -m benchmarks.training --model moe --tokens 256 --in-turn --steps 10 $(ARGS)

bench-context: .venv-bench/installed
	$(TRAIN) --model long --tokens 8192 --in-turn --warm-up 1 --steps 3 \
		--engines whole-sequence context ulysses $(ARGS)

longest-sequence: .venv-dev/installed
	.venv-dev/bin/python -m benchmarks.longest_sequence $(ARGS)

timeline: .venv-dev/installed
	.venv-dev/bin/python -m benchmarks.timeline $(ARGS)

deepspeed-parity: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.deepspeed_parity $(ARGS)

package-check:
	PYTHON=$(PYTHON) .ci/package-check

post-training-check:
	PYTHON=$(if $(OWN_VENV),,$(PYTHON)) .ci/post-training-check

$(LOWEST)/installed: pyproject.toml constraints.txt .ci/lowest-versions
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python .ci/lowest-versions $(if $(filter lowest,$(TORCH)),--torch) > $(@D)/lowest.txt
	$(@D)/bin/pip install --quiet $$(grep '^torch==' $(@D)/lowest.txt)
	$(@D)/bin/pip install --quiet --constraint $(@D)/lowest.txt --editable '.[test]'
	touch $@

# torch goes first, so that no other package chooses its build.
.venv-%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS_$*)]'
	touch $@
