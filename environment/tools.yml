# Linters, and the Python that drives the server in tests.
channels: [conda-forge]
dependencies:
  - clang=21
  - clang-tools=21
  - clang-format=21
  - shellcheck
  - ruff
  - python=3.12
  - pip
