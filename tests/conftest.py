import functools
import shutil
import threading
from collections import Counter
from http.server import ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
import torch
import yaml
from helpers import cli, save_diffusion, save_tiny_vit
from lab import write_lab
from scenes import write_cells, write_set


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def shard_cache(tmp_path_factory, monkeypatch):
    """Each test starts with none. A command in another process has to be given it."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("unidense_pl.data.store.user_cache_path", lambda _: folder)
    return folder / "shards"


@pytest.fixture
def serve(shards, monkeypatch):
    """Starts a server and gives its URL. `serve.fetched` counts the requests for each shard."""
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})  # so that tests meet the package's own retries
    servers = []

    def start(handler, folder=shards):
        server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=folder))
        server.fetched = start.fetched
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    start.fetched = Counter()
    yield start
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="session")
def tiny_vit(home):
    return save_tiny_vit(home / "vit")


@pytest.fixture(scope="session")
def tiny_diffusion(home):
    return save_diffusion(home / "diffusion")


@pytest.fixture(scope="session")
def raw(home):
    cli("render", "--out", home / "raw", "--views", 40, "--held-out", 13, "--size", 64)
    return home / "raw"


@pytest.fixture(scope="session")
def shards(home, raw):
    """Three uneven training shards, and one each for validation and test."""
    cli("prepare", raw, "--out", home / "shards", "--size", 64, "--shard-views", 17)
    return home / "shards"


@pytest.fixture(scope="session")
def lab(home):
    """A user's own tasks, with their shards in `shards`."""
    folder = write_lab(home / "lab")
    cli("prepare", folder / "tasks.yaml", "--out", folder / "shards", "--size", 32, "--shard-views", 4)
    return folder


@pytest.fixture(scope="session")
def tiny(home, shards, tiny_vit):
    """Options that shrink every stage to a second or so."""
    recipe = {"init_args": {"recipe": {"steps": 2, "router_lr": 1e-3}}}
    backbone = {"init_args": {"source": tiny_vit}}
    head = {"class_path": "unidense_pl.models.heads.LightHead"}  # it learns within stage 1's steps
    overlay = {
        "name": "tiny",
        "data": {
            "shards": str(shards),
            "size": 32,
            "batch_size": 3,
            "episodes": 4,
            "episodes_per_update": 2,
            "shots": 3,
            "queries": 2,
            "classes": ["chair", "table"],
            "val_views": 5,
            "val_episodes": 3,
            "micro_batch": 4,
        },
        "trainer": {"accelerator": "cpu", "precision": "32-true", "log_every_n_steps": 1},
        "stages": {
            "pretrain": {
                "model": {"init_args": {"backbone": backbone, "head": head, "backbone_lr": 2e-3}},
                "trainer": {"max_steps": 4},
            },
            "meta": {"model": recipe},
            "test": {"model": recipe},
        },
    }
    (home / "tiny.yaml").write_text(yaml.safe_dump(overlay))
    return ["--config", "small.yaml", "--config", home / "tiny.yaml"]


@pytest.fixture(scope="session")
def trained(home, tiny):
    """The folder of fold 1 after both fits."""
    for config in ("pretrain.yaml", "meta.yaml"):
        cli("fit", "--config", config, *tiny, "--runs", home / "runs")
    return home / "runs/tiny/fold1"


@pytest.fixture(scope="session")
def task(home, trained):
    """A task file of 16-bit values on the checkpoint, in its support folder."""
    folder = write_set(home / "values", range(3), lambda ids: ids.astype(np.uint16) * 900 + 100)
    cli("adapt", folder, "--out", folder / "task", "--kind", "values", "--checkpoint", trained / "meta/final.ckpt")
    return folder / "task"


@pytest.fixture(scope="session")
def classes_task(home, tiny_vit):
    """One of three classes with no checkpoint, which looks at an image in quarters."""
    folder = write_set(home / "classes", range(3))
    cli("adapt", folder, "--out", folder / "task", "--backbone", tiny_vit, "--size", 576)
    return folder / "task"


@pytest.fixture(scope="session")
def objects_task(home, tiny_vit):
    folder = write_cells(home / "cells", range(6))
    cli("adapt", folder, "--out", folder / "task", "--backbone", tiny_vit)
    return folder / "task"


@pytest.fixture(scope="session")
def full_size_diffusion(home):
    """Stable Diffusion 1.5's architecture with a random UNet, and the real VAE."""
    folder = home / "sd15"
    yield save_diffusion(folder, real_vae=True, sample_size=64, cross_attention_dim=768, attention_head_dim=8)
    shutil.rmtree(folder)
