name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # Weekly, to meet each new JAX release.

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 75
    strategy:
      fail-fast: false
      matrix:
        # Python 3.12 gets the newest JAX. Python 3.11 gets the oldest that we support.
        python: ${{ fromJSON(github.event_name == 'schedule' && '["3.12"]' || '["3.11", "3.12"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.python }}
      - run: .ci/run ${{ matrix.python }}
