import json
import time

from helpers import cli

from unidense_pl.data.datamodule import BenchmarkDataModule


def test_a_slow_loader_shows_as_waiting(tiny, tmp_path, monkeypatch):
    def slowly(self, real=BenchmarkDataModule.train_dataloader):
        for number, batch in enumerate(real(self)):
            time.sleep(1 if number == 2 else 0)
            yield batch

    monkeypatch.setattr(BenchmarkDataModule, "train_dataloader", slowly)
    cli("fit", "--config", "pretrain.yaml", *tiny, "--runs", tmp_path)
    lines = [json.loads(line) for line in (tmp_path / "tiny/fold1/pretrain/speed.jsonl").read_text().splitlines()]
    waited = [line["speed/data_wait"] * 3 / line["speed/samples_per_second"] for line in lines]  # in seconds
    assert len(waited) == 4 and sorted(waited)[-1] >= 1 > sorted(waited)[-2]
