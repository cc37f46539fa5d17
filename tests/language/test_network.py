import pytest
import torch
import torch.nn.functional as F
import transformers

from unidense_pl.language.batches import Batch
from unidense_pl.language.encoders import ImageEncoder
from unidense_pl.language.losses import loss_of
from unidense_pl.language.network import UniBoost
from unidense_pl.language.sets import Captions, Questions, Segments, Text

pytestmark = pytest.mark.xdist_group("language")


@pytest.fixture
def network(encoders):
    return UniBoost(encoders["mae"], encoders["t5"], 32, 1, ["red", "blue"], {}).eval()


def test_the_mae_gives_every_patch_in_its_place(encoders):
    images, theirs = torch.rand(2, 3, 32, 32), transformers.ViTMAEModel.from_pretrained(encoders["mae"], mask_ratio=0.0)
    shuffled = theirs((images - 0.4) / 0.5)
    tokens = shuffled.last_hidden_state[:, 1:].take_along_dim(shuffled.ids_restore[..., None], 1)
    ours = ImageEncoder(encoders["mae"])(images)[-1].flatten(2).mT
    torch.testing.assert_close(ours, F.layer_norm(tokens, [32]), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("image", "text"), [("mae", "t5"), ("clip", "clip")])
def test_a_network_is_rebuilt_from_its_arguments_alone(image, text, encoders):
    first = UniBoost(encoders[image], encoders[text], 32, 1, [], {}).eval()
    second = UniBoost(**first.arguments | {"image_encoder": "nowhere", "text_encoder": "nowhere"}).eval()
    second.load_state_dict(first.state_dict())
    images = torch.rand(1, 3, 48, 40)
    one, other = (own.segment(own.look(images), own.embed(["a", "red chair"])) for own in (first, second))
    assert one.shape == (1, 2, 24, 20) and torch.equal(one, other) and not torch.equal(one[:, 0], one[:, 1])


def test_a_checkpoint_cannot_name_a_kernel_to_fetch(encoders):
    blueprint = ImageEncoder(encoders["mae"]).blueprint
    blueprint["config"]["attn_implementation"] = "no such thing"
    assert ImageEncoder("nowhere", blueprint).model.config._attn_implementation in ("sdpa", "eager")


def test_a_text_does_not_depend_on_its_neighbours_or_a_word_on_later_ones(network):
    texts, cells = ["what is it?", "what colour is the large refrigerator?"], torch.randn(2, 32, 4, 4)
    torch.testing.assert_close(network.embed(texts)[:1], network.embed(texts[:1]))
    together, alone = network.answer(cells, network.text(texts)), network.answer(cells[:1], network.text(texts[:1]))
    torch.testing.assert_close(together[:1], alone)
    one, other = network.continuations(cells[[0, 0]], torch.tensor([[5, 6, 7], [5, 6, 8]]))
    assert torch.allclose(one[:3], other[:3], atol=1e-5) and not torch.allclose(one[3], other[3], atol=1e-3)


def test_each_task_learns_to_tell_two_images_apart(network):
    images = torch.zeros(2, 3, 32, 32)
    images[0, 0, :16], images[1, 2, :, :16] = 1, 1
    maps = torch.where(images[:, :1] > 0, 1, torch.where(images[:, 2:] > 0, 0, -1)).float()
    tasks = {
        "masks": (Segments([], [], {1: "blue", 2: "red"}), []),
        "captions": (Captions([], []), [Text("a red top"), Text("blue on the left")]),
        "questions": (Questions([], []), [Text("colour?", (answer,)) for answer in network.answers]),
    }
    network.train().text.requires_grad_(False).eval()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(50):
        sight = network.look(images)
        sum(
            loss_of(network, own, Batch("", images, maps, texts, [0, 1]), sight) for own, texts in tasks.values()
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
    sight = network.look(images)
    assert network.caption(sight.fused, network.piece_table()) == ["a red top", "blue on the left"]
    assert network.answer(sight.fused, network.text(["colour?"] * 2)).argmax(1).tolist() == [0, 1]
    found = network.segment(sight, network.embed(["red", "blue"])) > 0
    assert (found == images[:, ::2, ::2, ::2].bool()).float().mean() > 0.97
