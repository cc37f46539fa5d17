"""Slow checks of the whole product: installed elsewhere, and at the size of Stable Diffusion."""

import os
import shutil
import site
import subprocess
import sys

import pytest
from helpers import ROOT, finish, scores, spawn

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_finds_its_configs_and_runs(origin, tiny, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, command = tmp_path / "venv/bin/pip", [tmp_path / "venv/bin/unidense-pl"]
    source = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run([pip, "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([pip, "install", "-q", "--no-deps", source], check=True)
    # The dependencies are lent by a path file, which does not bring the editable install of the checkout with it.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    where = [tmp_path / "venv/bin/python", "-c", "from unidense_pl.cli.configs import PACKAGED; print(PACKAGED)"]
    assert subprocess.check_output(where, cwd=tmp_path, text=True).strip() == str(packages / "unidense_pl/configs")

    for arguments in (["fit", "--config", "pretrain.yaml"], ["fit", "--config", "meta.yaml"], ["test"]):
        finish(spawn(*arguments, *tiny, command=command, cwd=tmp_path))
    assert len(scores(tmp_path / "runs")["episodes"]) == 3


def test_the_full_size_unet_goes_through_all_three_stages(full_size_diffusion, shards, tmp_path):
    stages = [
        ["fit", "--config", "pretrain.yaml", "--config", "smoke.yaml", "--model.backbone.source", full_size_diffusion],
        ["fit", "--config", "meta.yaml", "--config", "smoke.yaml"],
        ["test", "--config", "smoke.yaml"],
    ]
    try:
        for arguments in stages:
            process = spawn(*arguments, "--data.shards", shards, "--runs", tmp_path)
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, output
            print(f"{' '.join(arguments[:3])}: peak resident memory {usage.ru_maxrss / 2**20:.1f} GiB")
        print(
            {
                str(path.relative_to(tmp_path)): f"{path.stat().st_size / 1e9:.1f} GB"
                for path in tmp_path.rglob("*.ckpt")
            }
        )
        summary = scores(tmp_path)["summary"]
        assert {row["task"] for row in summary} == {"segment_semantic", "normal"}
        # The UNet is random, so the readout can learn little more than a constant, and must not be far worse.
        errors = {row["method"]: row["mean"] for row in summary if row["metric"] == "true_angle"}
        assert errors["unidense"] != errors["constant"] and errors["unidense"] < 1.5 * errors["constant"]
    finally:
        shutil.rmtree(tmp_path)
