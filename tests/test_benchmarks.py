import sys

import pytest
from helpers import ROOT, finish, spawn


@pytest.mark.slow
def test_the_package_agrees_with_the_straightforward_implementation():
    output = finish(spawn("--check", command=[sys.executable, ROOT / "benchmarks/speed"]))
    assert output.count("from the baseline's result") == 8
