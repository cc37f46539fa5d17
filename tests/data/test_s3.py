"""All three stages on shards in a bucket, which a server on loopback holds."""

import fsspec
import pytest
from helpers import all_stages, changed, refusal, scores, weights
from moto.server import ThreadedMotoServer


@pytest.fixture
def bucket(shards, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    files = fsspec.filesystem("s3")
    files.mkdir("lab")
    files.put(str(shards), "lab/shards", recursive=True)
    yield "s3://lab/shards"
    files.clear_instance_cache()
    server.stop()


def test_the_stages_give_what_they_do_on_a_folder(bucket, tiny, trained, tmp_path):
    all_stages(*tiny, "--data.shards", bucket, "--data.workers=1", "--data.max_queries=3", "--runs", tmp_path)
    for stage in ("pretrain", "meta"):
        ours, expected = (weights(run / stage / "final.ckpt") for run in (tmp_path / "tiny/fold1", trained))
        assert not changed(expected, ours)
    assert max(episode["queries"] for episode in scores(tmp_path)["episodes"]) == 3
    assert "is missing" in refusal("fit", "--config", "pretrain.yaml", *tiny, "--data.shards", f"{bucket}/none")
