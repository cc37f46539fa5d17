import sys

import pytest
from helpers import ROOT, finish, spawn


@pytest.mark.slow
def test_the_package_agrees_with_the_straightforward_implementation():
    output = finish(spawn("--check", command=[sys.executable, ROOT / "benchmarks/speed"]))
    assert output.count("from the baseline's result") == 8


@pytest.mark.slow
def test_the_gpu_check_in_its_tiny_form(tmp_path):
    script = ROOT / "benchmarks/speed/gpu_check.py"
    finish(spawn("--tiny", "--out", tmp_path, command=[sys.executable, script]), timeout=900)
    report = (tmp_path / "report.md").read_text()
    assert report.count("| passed |") == 14 and "FAILED" not in report
    for expected in ("of the peak", "| meta | speed/data_wait |", "paper's head: speed over baseline", "`aten::"):
        assert expected in report
