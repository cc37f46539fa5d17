"""`fit` and `test` for UniBoost."""

import json
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from unidense_pl.checkpoints import FINAL
from unidense_pl.cli.run_cli import RunCLI
from unidense_pl.cli.runs import fingerprint, result_settings
from unidense_pl.errors import UserError
from unidense_pl.files import write_json
from unidense_pl.hardware import best_precision
from unidense_pl.labels.encodings import encoding_from
from unidense_pl.language.data import Fold, UniBoostData
from unidense_pl.language.module import UniBoostModule
from unidense_pl.language.network import STAGE, UniBoost
from unidense_pl.language.scoring import score
from unidense_pl.language.sets import Measured, Restored
from unidense_pl.predictor.scores import figure_table
from unidense_pl.progress import aligned


class UniBoostCLI(RunCLI):
    """UniBoost's multitask fine-tuning and its test. It lives in RUNS/NAME/uniboost, or RUNS/NAME/FOLD/uniboost."""

    models = UniBoostModule
    data_class = UniBoostData
    _built: Namespace | None = None

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument("--fold", type=Fold | None, help="Hold out this fold of PASCAL-5i or COCO-20i.")
        if self.command == "test":
            parser.add_argument("--checkpoint", type=str | None, help="In place of the run's own final.ckpt.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("fold", "data.fold")
        parser.link_arguments("seed_everything", "data.seed")

    def instantiate(self) -> Namespace:
        """Once, since the settings need the data read too."""
        self._built = self._built or super().instantiate()
        return self._built

    def folder(self) -> Path:
        return Path(self.config.runs, self.config.name, self.config.fold or "", STAGE).expanduser()

    def settings(self) -> dict[str, Any]:
        return result_settings(STAGE, dict(self.config.items())) | {
            "data checksums": self.instantiate().data.checksums()
        }

    def test(self) -> None:
        path = Path(self.config.checkpoint or self.folder() / FINAL).expanduser()
        if self.config.checkpoint is None and not path.exists():
            raise UserError(f"there is no {path}. Run `unidense-pl fit` with the same configs, name and fold first.")
        network, header = UniBoost.load(path)
        data = self.instantiate().data
        if self.config.fold not in (None, header["fold"]):
            raise UserError(f"{path} did not hold out {self.config.fold}, so it has been trained on its classes.")
        sets = data.test_sets({title: encoding_from(scale) for title, scale in header["scales"].items()})
        if not sets:
            raise UserError("data.sets has no set with a val or test split.")
        trained_on = "rendered rooms" if header["rendered"] else "other data than rendered rooms"
        results = {}
        print(f"Scored on {data.note}, at {header['size']} pixels; trained on {trained_on}.")
        network.to(self.device)
        for title, source in sets.items():
            own_head = isinstance(source, Measured | Restored)
            if title not in network.channels if own_head else source.task not in header["tasks"]:
                print(f"\n{title}: not scored, since the checkpoint was not trained for it.")
                continue
            with best_precision(self.device):
                scores = score(network, header, title, source)
            results[title] = {"task": source.task, "images": len(source), "scores": scores}
            means = {row: cells for row, cells in scores.items() if not row.startswith(("IoU", "AP"))}
            print(f"\n{title}, {len(source)} images\n{aligned(figure_table(means))}", flush=True)
        sources = json.loads(json.dumps(data.sources, default=vars))
        run = {"checkpoint sha256": header["sha256"], "root": str(data.root), "sets": sources}
        target = self.folder() / f"test-{fingerprint(run)}.json"
        write_json(target, run | {"data": data.note, "trained_on_rendered": header["rendered"], "results": results})
        print(f"\nThese and each name's scores are in {target}")
