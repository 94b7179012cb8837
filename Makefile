# Every target sets up what it needs under .envs/. To choose the Python: make PYTHON=/path/to/python

BIN := .envs/main/bin
DEPENDENCIES := setup.py paddle_trainer/stacks.py requirements.txt requirements-dev.txt
# With more workers than cores, the tests of stalls and waits fail now and then.
WORKERS ?= 2
MARKS ?= not slow
PYTEST := -m pytest --numprocesses $(WORKERS) --dist worksteal
TRAINER_TESTS := $(wildcard $(addprefix tests/,budget capture compat fitting session support training)) \
	tests/commands/test_run.py tests/commands/test_doctor.py $(addprefix tests/planning/,test_depth.py test_estimate.py test_estimate_parts.py test_vision_towers.py)
OLDER_STACK := from paddle_trainer.stacks import OLDER; print(*OLDER.requirements(), sep="\n")

# uv installs no bytecode. If Python may not write it either, each import of the stack takes several times as long.
unexport PYTHONDONTWRITEBYTECODE
# One import after installing writes it, which the test workers would otherwise all do at once.
WRITE_BYTECODE = $(@D)/bin/python -W ignore -c

.PHONY: test test-quick test-slow test-older test-formers test-toolkit check-package follow-guides example lint format catalogue hooks clean

test: .envs/main/ready
	$(BIN)/python $(PYTEST) -m "$(MARKS)" $(ARGS)

test-quick: .envs/main/ready
	$(BIN)/python $(PYTEST) -m quick $(ARGS)

test-slow: .envs/main/ready
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-older: .envs/older/ready
	.envs/older/bin/python $(PYTEST) -m "not slow" $(or $(ARGS),$(TRAINER_TESTS))

# Its Paddle is that of `make test`, so a test without a trainer would only be repeated.
test-formers: .envs/formers/ready
	.envs/formers/bin/python $(PYTEST) -m "not slow and not without_trainer" $(or $(ARGS),$(TRAINER_TESTS) tests/formers_cli tests/planning/test_estimate_modes.py)

test-toolkit: .envs/toolkit/ready
	.envs/toolkit/bin/python -m pytest tests/examples/test_segmentation.py

check-package:
	scripts/check-package

follow-guides:
	"$$(scripts/find-python)" scripts/follow_guides.py $(ARGS)

example: .envs/main/ready
	$(BIN)/python examples/finetune_classifier.py --output_dir output/classifier \
		--do_train --do_eval --do_predict --skip_memory_metrics false $(ARGS)

lint: .envs/main/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .envs/main/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

catalogue: .envs/main/ready
	$(BIN)/python scripts/catalogue.py

hooks: .envs/main/ready
	$(BIN)/pre-commit install

clean:
	rm -rf .envs build dist *.egg-info

.envs/main/ready: $(DEPENDENCIES)
	@scripts/install $(@D) -r requirements.txt -r requirements-dev.txt
	@$(WRITE_BYTECODE) 'import paddlenlp.trainer'
	@touch $@

.envs/formers/ready: $(DEPENDENCIES)
	@scripts/install $(@D) -e '.[formers]' -r requirements-dev.txt
	@$(WRITE_BYTECODE) 'from paddleformers.trainer import Trainer'
	@touch $@

# Paddle with a toolkit that has a loop of its own, and no PaddleNLP. PaddleSeg's OpenCV is built for NumPy 1,
# and needs libGL until the headless build overwrites it.
.envs/toolkit/ready: $(DEPENDENCIES)
	@scripts/install $(@D) -e . paddlepaddle==3.3.1 paddleseg==2.8.0 'numpy<2' setuptools pytest pytest-timeout
	@scripts/install $(@D) --no-deps opencv-python-headless==4.5.5.64
	@touch $@

# The stack of the [gpu] extra, with the CPU build of Paddle.
.envs/older/ready: $(DEPENDENCIES)
	@scripts/install $(@D) -e .
	@$(@D)/bin/python -c '$(OLDER_STACK)' > $(@D)/stack.txt
	@scripts/install $(@D) -r $(@D)/stack.txt -r requirements-dev.txt
	@$(WRITE_BYTECODE) 'import zlib, paddlenlp.trainer'
	@touch $@
