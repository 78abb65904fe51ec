repos:
  - repo: local
    hooks:
      - id: lint
        name: clang-format, clang-tidy, ruff and mypy
        entry: scripts/env python scripts/lint.py
        language: system
        require_serial: true
