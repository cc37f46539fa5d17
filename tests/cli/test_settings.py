"""Settings that would be misread get one message."""

import pytest
from helpers import refusal


@pytest.mark.parametrize(
    ("stage", "overlay", "cause"),
    [
        ("pretrain", "model: {init_args: {warmup: 500}}", "warmup is 500, and must be a share"),
        ("pretrain", "name: null", "name is null"),
        ("pretrain", "save_minutes: ~", "save_minutes is null"),
        ("pretrain", "data: {batch_size: null}", "data.batch_size is null"),
        ("pretrain", "trainer: {max_steps: null}", "trainer.max_steps is null"),
        ("pretrain", "model: {init_args: null}", "init_args is null"),
        ("pretrain", "model: {init_args: {router_noise: null}}", "model.router_noise is null"),
        ("pretrain", "model: {init_args: {head: {init_args: {width: null}}}}", "model.head.width is null"),
        ("meta", "model: {init_args: {recipe: {mirror: null}}}", "model.recipe.mirror is null"),
        ("uniboost", "data: {sets: {a: {kind: null, images: a}}}", "kind"),
        ("pretrain", "trainer: {strategy: ddp_spawn}", "Use ddp"),
    ],
)
def test_a_setting_that_cannot_be_meant(stage, overlay, cause, tiny, tmp_path):
    (tmp_path / "overlay.yaml").write_text(overlay)
    earlier = [] if stage == "uniboost" else tiny
    assert cause in refusal("fit", "--config", f"{stage}.yaml", *earlier, "--config", tmp_path / "overlay.yaml")
