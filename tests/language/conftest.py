import json

import pytest
import torch
import yaml
from helpers import cli

NARROW = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.fixture(scope="session", autouse=True)
def rivals_cache(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unidense_pl.language.rivals.user_cache_path", lambda _: home / "cache")
        yield home / "cache/rivals"


@pytest.fixture(scope="session")
def encoders(home):
    """Folders of a tiny MAE, T5, CLIP and SigLIP with random weights. All have T5's real tokenizer."""
    import transformers as t

    torch.manual_seed(0)
    image = {"image_size": 32, "patch_size": 8, **NARROW}
    decoder = {f"decoder_{key}": value for key, value in NARROW.items()}
    text = {"vocab_size": 32128, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 0, **NARROW}
    models = {
        "mae": t.ViTMAEForPreTraining(t.ViTMAEConfig(**image, **decoder)),
        "t5": t.T5ForConditionalGeneration(t.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)),
        "clip": t.CLIPModel(t.CLIPConfig(text_config=text, vision_config=image)),
        "siglip": t.SiglipModel(t.SiglipConfig(text_config=text, vision_config=image)),
    }
    tokenizer = t.AutoTokenizer.from_pretrained("google-t5/t5-small")
    for name, model in models.items():
        model.save_pretrained(home / name)
        tokenizer.save_pretrained(home / name)
        (home / name / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.4] * 3}))
    return {name: str(home / name) for name in models}


@pytest.fixture(scope="session")
def named(home):
    cli("render", "--named", "--out", home / "named", "--views", 10, "--held-out", 6, "--size", 32)
    return home / "named"


@pytest.fixture(scope="session")
def boost(home, encoders, named):
    """Options for two rounds of all ten sets, with both encoders tuned."""
    model = {"image_encoder": encoders["mae"], "text_encoder": encoders["t5"], "width": 32, "fusion_depth": 1}
    overlay = {
        "name": "boost",
        "model": {"init_args": model | {"image_lr": 1e-4, "text_lr": 1e-4}},
        "data": {"root": str(named), "size": 32, "batch_size": 4, "val_images": 3, "least_images": 40},
        "trainer": {"accelerator": "cpu", "precision": "32-true", "max_steps": 20, "log_every_n_steps": 1},
    }
    (home / "boost.yaml").write_text(yaml.safe_dump(overlay))
    return ["--config", "uniboost.yaml", "--config", "uniboost-small.yaml", "--config", home / "boost.yaml"]


@pytest.fixture(scope="session")
def boosted(home, boost):
    cli("fit", *boost, "--runs", home / "runs")
    return home / "runs/boost/uniboost"
