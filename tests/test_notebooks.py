import json
import re
import shutil

import pytest
from helpers import ROOT, cli


@pytest.fixture
def execute(tmp_path, monkeypatch, capsys):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")

    def run(name):
        cells = json.loads((ROOT / "notebooks" / name).read_text())["cells"]
        assert not any(cell.get("outputs") for cell in cells)
        capsys.readouterr()
        exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
        return capsys.readouterr().out

    return run


def test_own_task(execute):
    printed = execute("own-task.ipynb")
    assert float(re.search(r"mean IoU ([\d.]+\d)", printed)[1]) > 0.7 and "(96, 96) [0 1]" in printed


def test_routing(execute, trained, tiny, tmp_path):
    shutil.copytree(trained.parent, tmp_path / "runs/tiny")
    cli("test", *tiny, "--runs", tmp_path / "runs")
    assert len(re.findall(r"shares \d+% of its experts with", execute("routing.ipynb"))) == 3
