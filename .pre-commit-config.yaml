# `make hooks` installs these. They use the project's own environment, so they agree with `make lint` and with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .envs/main/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .envs/main/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .envs/main/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-rules
        name: import rules
        entry: .envs/main/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
