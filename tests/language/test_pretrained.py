"""Masks from names with no checkpoint, and UniBoost's start from them."""

import json
import shutil

import numpy as np
import pytest
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from helpers import cli, refusal
from PIL import Image

import unidense_pl
from unidense_pl.language.cells import Cells, pooled_cells, read_view
from unidense_pl.language.edges import snapped
from unidense_pl.language.encoders import paired_encoders
from unidense_pl.language.network import UniBoost
from unidense_pl.language.rivals import embedded_rivals, logits_alone, prompts, shares_among

pytestmark = pytest.mark.xdist_group("language")


@pytest.fixture
def tiny(encoders, tiny_vit, monkeypatch):
    for name, side in {"GUIDE_SIDE": 96, "WHOLE_SIDE": 64, "CORNER_SIDE": 32}.items():
        monkeypatch.setattr(f"unidense_pl.language.pretrained.{name}", side)
    return "--encoders", encoders["siglip"], "--backbone", tiny_vit


def test_texts_and_images_are_embedded_as_siglip_itself_does(encoders):
    image, text = paired_encoders(encoders["siglip"])
    texts, images = ["a cat", "a large red refrigerator"], torch.rand(2, 3, 32, 32)
    ids = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")(texts, padding="max_length", max_length=64)
    theirs = transformers.SiglipModel.from_pretrained(encoders["siglip"])(
        torch.tensor(ids["input_ids"]), (images - 0.4) / 0.5
    )
    torch.testing.assert_close(text.pooled(texts), theirs.text_embeds)
    torch.testing.assert_close(image.pooled(images), theirs.image_embeds)


def test_where_all_cells_are_alike_each_is_siglips_pooling_with_even_attention(encoders, monkeypatch):
    monkeypatch.setattr("unidense_pl.language.cells.SHARED", 0)
    image, _ = paired_encoders(encoders["siglip"])
    image.model.head.attention.in_proj_weight[:32] = 0
    images, guide = torch.rand(1, 3, 32, 32), torch.ones(1, 5, 3, 7)
    cells = pooled_cells(image, [read_view(image, images, guide)[0]], guide)
    torch.testing.assert_close(cells.embeddings, image.pooled(images)[..., None, None].expand(1, 32, 3, 7))


def test_a_rival_keeps_its_cells_as_background_unless_it_is_a_names_synonym():
    name, other, rival = torch.eye(3)
    synonym = F.normalize(name + 0.2 * other, dim=0)
    cells = Cells(torch.stack([synonym, rival], 1)[None, :, None], torch.eye(2)[None, :, None])
    rivals = torch.stack([synonym, rival])
    assert shares_among(cells, name[None], rivals).argmax(1).tolist() == [[[1, 0]]]
    alone = logits_alone(cells, torch.stack([name, other]), rivals)
    assert alone.gt(0).tolist() == [[[[True, False]], [[False, False]]]]


@pytest.mark.parametrize("shift", [-3, 3])
def test_a_border_moves_onto_the_images_edge(shift):
    columns = torch.arange(40.0).expand(1, 1, 20, 40)
    image = (columns >= 20).expand(1, 3, 20, 40) * 0.3 + 0.02 * torch.rand(1, 3, 20, 40)
    right = ((columns - 19.5 - shift) / 3).sigmoid()
    sharp = snapped(torch.cat([1 - right, right], 1), image)
    assert (sharp.argmax(1) == (columns[0] >= 20)).float().mean() > 0.99
    torch.testing.assert_close(sharp.sum(1), torch.ones(1, 20, 40))


def test_names_are_put_as_people_would_say_them():
    names = ["a dog", "sky-other-merged", "t-shirt", "theatre"]
    assert prompts(names) == [f"a photo of a {name}." for name in ("dog", "sky", "t-shirt", "theatre")]


def test_the_rivals_cache_changes_nothing_even_when_damaged(encoders, rivals_cache):
    _, text = paired_encoders(encoders["siglip"])
    first = embedded_rivals(text)
    assert torch.equal(embedded_rivals(text), first)
    (path,) = rivals_cache.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    torch.testing.assert_close(embedded_rivals(text), first)


def test_segment_needs_no_checkpoint_and_python_gives_the_same(tiny, named, tmp_path, capsys):
    images = tmp_path / "images"
    images.mkdir()
    sizes = {"wide": (70, 45), "strip": (150, 40), "dot": (1, 1)}
    for name, size in sizes.items():
        Image.open(min((named / "test/images").iterdir())).resize(size).save(images / f"{name}.png")
    cli("segment", images, "--classes", "Wall, floor", "--out", tmp_path / "out", *tiny)
    segmenter = unidense_pl.segmenter(["wall", "floor"], encoders=tiny[1], backbone=tiny[3])
    for name, size in sizes.items():
        mask = Image.open(tmp_path / "out" / f"{name}.png")
        assert mask.size == size and np.array_equal(mask, segmenter.predict(images / f"{name}.png"))
    capsys.readouterr()
    cli("describe", images, "--classes", "bed,lamp", *tiny[:2])
    assert [line.split("\t")[1] in ("bed", "lamp") for line in capsys.readouterr().out.splitlines()] == [True] * 3


def test_mistakes_get_one_message(tiny, encoders, boosted, named, tmp_path):
    images, out = named / "test/images", ("--out", tmp_path / "out")
    assert "need a checkpoint" in refusal("describe", images)
    assert "no image or folder" in refusal("segment", tmp_path / "none", "--classes", "bed", *out)
    assert "is no SigLIP" in refusal("segment", images, "--classes", "bed", "--encoders", encoders["mae"], *out)
    assert "its own encoders" in refusal("segment", boosted / "final.ckpt", images, "--classes", "bed", *out, *tiny)
    assert "Leave out --kind" in refusal("adapt", images, "--classes", "bed", "--kind", "values", *out, *tiny)
    assert "needs --classes" in refusal("adapt", images, *out, *tiny)


def test_a_siglip_pair_starts_from_what_it_knows_and_its_checkpoint_stands_alone(
    boost, encoders, tiny_vit, named, tmp_path
):
    pair = str(shutil.copytree(encoders["siglip"], tmp_path / "siglip"))
    images = torch.rand(2, 3, 32, 32)
    network = UniBoost(pair, pair, 32, 1, [], {}, guide=tiny_vit).eval()
    sight, names = network.look(images), network.text.pooled(prompts(["wall", "lamp"]))
    known = F.interpolate(logits_alone(sight.cells, names, network.start.rivals), (16, 16), mode="bilinear")
    torch.testing.assert_close(network.segment(sight, network.embed(["wall", "lamp"])), known)

    models = f"--model.image_encoder={pair}", f"--model.text_encoder={pair}", f"--model.guide={tiny_vit}"
    frozen = "--model.image_lr=0", "--model.text_lr=0", "--trainer.max_steps=10"
    cli("fit", *boost, *models, *frozen, "--runs", tmp_path)
    shutil.rmtree(pair)
    tuned, _ = UniBoost.load(tmp_path / "boost/uniboost/final.ckpt")
    added = tuned.segment(tuned.look(images), tuned.embed(["wall", "lamp"])) - known
    assert 0 < added.abs().max() < 0.5
    cli("test", *boost, "--runs", tmp_path)
    assert len(json.loads(next(tmp_path.rglob("test-*.json")).read_text())["results"]) == 10


@pytest.mark.slow
def test_the_real_models_find_a_cat_and_a_person_and_no_car():
    segmenter = unidense_pl.segmenter("cat,person,car")
    cat, person, cup = map(segmenter.predict, (skimage.data.cat(), skimage.data.astronaut(), skimage.data.coffee()))
    assert (cat == 1).mean() > 0.7 and person[120, 225] == 2 and (cup > 0).mean() < 0.02
    assert (cat == 3).mean() + (person == 3).mean() < 0.02
