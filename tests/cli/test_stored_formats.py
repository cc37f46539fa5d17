"""Shards, checkpoints and scores of version 1, which knew only Taskonomy, give what today's do."""

import json
import shutil

import torch
from helpers import changed, cli, scores, weights

from unidense_pl.checkpoints import HEADER, read_checkpoint


def without(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def test_version_1(shards, raw, tiny, trained, tmp_path, capsys):
    old = shutil.copytree(shards, tmp_path / "shards")
    manifest = without(json.loads((old / "manifest.json").read_text()), "benchmark", "checksums") | {"version": 1}
    for split in manifest["splits"].values():
        split["shards"] = [without(shard, "image_set") for shard in split["shards"]]
    (old / "manifest.json").write_text(json.dumps(manifest))
    stage1 = shutil.copytree(trained / "pretrain", tmp_path / "old/tiny/fold1/pretrain")
    for path in stage1.glob("*.ckpt"):
        content = read_checkpoint(trained / "pretrain" / path.name)
        content[HEADER] = without(content[HEADER], "trained_on") | {"version": 1}
        torch.save(content, path)

    options = *tiny, "--data.shards", old, "--runs", tmp_path / "old"
    cli("fit", "--config", "pretrain.yaml", *options)
    assert "Training" not in capsys.readouterr().out
    cli("fit", "--config", "meta.yaml", *options)
    assert not changed(weights(trained / "meta/final.ckpt"), weights(stage1.parent / "meta/final.ckpt"))

    cli("test", *options)
    printed = capsys.readouterr().out
    cli("report", tmp_path / "old", "--out", tmp_path / "today")
    record = without(scores(tmp_path), "benchmark", "trained_on", "trained_tasks")
    next(tmp_path.rglob("scores.json")).write_text(json.dumps(record))
    cli("report", tmp_path / "old")
    assert (tmp_path / "old/report.html").read_bytes() == (tmp_path / "today/report.html").read_bytes()

    cli("prepare", raw, "--out", old, "--size", 64, "--shard-views", 17)
    assert (old / "manifest.json").read_bytes() == (shards / "manifest.json").read_bytes()
    capsys.readouterr()
    cli("test", *options)
    remark, table = capsys.readouterr().out.split("\n", 1)
    assert "has been run before" in remark and printed.endswith(table) and scores(tmp_path) == record
