"""The pretrained image and text encoders, by their Hugging Face names. A blueprint rebuilds one with no download."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unidense_pl.errors import UserError, first_line
from unidense_pl.hardware import numbers_beside
from unidense_pl.models.backbone import resize

try:
    import transformers
    from tokenizers import Tokenizer
    from transformers.initialization import no_init_weights
except ImportError as error:
    raise UserError('UniBoost needs the extra `language`. In the clone, run `pip install ".[language]"`.') from error

LEVELS = 4
MAX_TOKENS = 64
TEXTS_IN_A_PASS = 16
SPECIAL_TOKENS = 2  # a tokenizer may add one at the start and one at the end
SIGLIP = "google/siglip2-base-patch16-224"
SIGLIP_IMAGE = "siglip_vision_model"
SIGLIP_TEXT = "siglip_text_model"


@contextmanager
def _loading(source: str, kind: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()  # it would list each decoder weight that is left out
    transformers.logging.disable_progress_bar()
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a download that breaks off raises the HTTP library's own errors
        raise UserError(
            f"cannot load {source!r} as {kind} ({first_line(error)[:200]}). Check the name; without "
            "a network, run `hf download NAME --local-dir FOLDER` elsewhere and give the folder."
        ) from error


def _pretrained(auto: Any, source: str, tower: str) -> Any:
    """Of a model with two towers, such as CLIP, only `tower` is loaded."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(config, tower, config)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    loader = transformers.SiglipTextModel if config.model_type == SIGLIP_TEXT else auto
    return loader.from_pretrained(source, config=config, dtype=torch.float32, trust_remote_code=False)


def _shell(auto: Any, config: dict[str, Any]) -> Any:
    """The model with its weights left unset, for a checkpoint to fill."""
    with no_init_weights():
        settings = transformers.AutoConfig.for_model(**_inert(config))
        if settings.model_type == SIGLIP_TEXT:  # which no Auto class knows
            return transformers.SiglipTextModel(settings)
        return auto.from_config(settings, trust_remote_code=False)


def _inert(config: Any) -> Any:
    """Without the settings through which a checkpoint could have code or kernels fetched."""
    if not isinstance(config, dict):
        return config
    if str(config.get("model_type")).startswith("timm"):
        raise ValueError("it wraps a timm model")
    fetching = "_implementation", "auto_map", "_name_or_path"
    return {key: _inert(value) for key, value in config.items() if not any(word in str(key) for word in fetching)}


class ImageEncoder(nn.Module):
    """A ViT of any pre-training. It gives the maps of four evenly spaced blocks, the earliest first."""

    def __init__(self, source: str, blueprint: dict[str, Any] | None = None) -> None:
        super().__init__()
        with _loading(source, "a ViT image encoder"):
            if blueprint is None:
                self.model = _pretrained(transformers.AutoModel, source, "vision_config")
                processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
                blueprint = {key: processor.get(f"image_{key}", [0.5] * 3) for key in ("mean", "std")}
                blueprint["config"] = _inert(self.model.config.to_dict())
            else:
                self.model = _shell(transformers.AutoModel, blueprint["config"])
            self.source = source
            self.blueprint = blueprint
            self.width = self.model.config.hidden_size
            self.stride = self.model.config.patch_size

    def forward(self, images: Tensor) -> list[Tensor]:
        rows, columns = self.grid(images)
        pixels = self.pixels(images)
        options = {}
        if self.model.config.model_type == "vit_mae":  # it sorts its patches by this noise, even when it masks none
            options["noise"] = torch.arange(rows * columns, device=images.device).expand(len(images), -1)
        states = self.model(pixels, interpolate_pos_encoding=True, output_hidden_states=True, **options).hidden_states
        return self.taps(states, (rows, columns))

    def grid(self, images: Tensor) -> tuple[int, int]:
        rows, columns = (max(1, round(side / self.stride)) for side in images.shape[-2:])
        return rows, columns

    def pixels(self, images: Tensor) -> Tensor:
        mean, deviation = (numbers_beside(images, self.blueprint[key])[:, None, None] for key in ("mean", "std"))
        return (resize(images, [cells * self.stride for cells in self.grid(images)]) - mean) / deviation

    def pooled(self, images: Tensor) -> Tensor:
        """SigLIP's own embedding of each image."""
        return F.normalize(self.model(self.pixels(images)).pooler_output.float(), dim=1)

    def taps(self, states: Sequence[Tensor], grid: tuple[int, int]) -> list[Tensor]:
        rows, columns = grid
        depth = len(states) - 1  # the first state is the input to the blocks
        taps = (states[math.ceil(depth * level / LEVELS)] for level in range(1, LEVELS + 1))
        # The patches are the last tokens, after any class token or registers.
        patches = (F.layer_norm(tokens[:, -rows * columns :], [self.width]) for tokens in taps)
        return [tokens.unflatten(1, (rows, columns)).permute(0, 3, 1, 2) for tokens in patches]


class TextEncoder(nn.Module):
    """With its tokenizer, and its table of word pieces, which the language head shares."""

    def __init__(self, source: str, blueprint: dict[str, Any] | None = None) -> None:
        super().__init__()
        with _loading(source, "a text encoder"):
            if blueprint is None:
                self.model = _pretrained(transformers.AutoModelForTextEncoding, source, "text_config")
                # For the first SigLIP, the Auto class takes a tokenizer that cannot be written into a checkpoint.
                is_siglip = self.model.config.model_type == SIGLIP_TEXT
                reader = transformers.PreTrainedTokenizerFast if is_siglip else transformers.AutoTokenizer
                words: Any = reader.from_pretrained(source, trust_remote_code=False)
                self.tokenizer = words.backend_tokenizer
                blueprint = {
                    "config": _inert(self.model.config.to_dict()),
                    "tokenizer": self.tokenizer.to_str(),
                    "end": words.sep_token_id if words.eos_token_id is None else words.eos_token_id,
                    "unknown": words.unk_token_id,
                    "padding": words.pad_token_id,
                }
            else:
                self.model = _shell(transformers.AutoModelForTextEncoding, blueprint["config"])
                self.tokenizer = Tokenizer.from_str(blueprint["tokenizer"])
        self.source = source
        self.blueprint = blueprint
        self.end = blueprint["end"]
        self.width = self.model.config.hidden_size
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    @property
    def table(self) -> Tensor:
        return self.model.get_input_embeddings().weight

    def forward(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """[texts, tokens, width], and which of those tokens are no padding."""
        ids, kept = self.padded([self.tokenizer.encode(text).ids for text in texts])
        tokens = self.model(ids, attention_mask=kept).last_hidden_state
        return F.layer_norm(tokens, [self.width]), kept

    def pooled(self, texts: Sequence[str]) -> Tensor:
        """SigLIP's own embedding of each text. It was trained on texts of full length, and attends to their padding."""
        rows = (self.tokenizer.encode(text).ids for text in texts)
        length = self.model.config.max_position_embeddings
        ids = torch.tensor([(row + [self.blueprint["padding"]] * length)[:length] for row in rows])
        parts = [self.model(part).pooler_output for part in ids.to(self.table.device).split(TEXTS_IN_A_PASS)]
        return F.normalize(torch.cat(parts).float(), dim=1)

    def pieces(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def padded(self, rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        longest = max(map(len, rows))
        device = self.table.device
        ids = torch.tensor([row + [self.end] * (longest - len(row)) for row in rows], device=device)
        kept = torch.tensor([[place < len(row) for place in range(longest)] for row in rows], device=device)
        return ids, kept

    def check_readable(self, texts: Sequence[str]) -> None:
        """Letters that the tokenizer lacks all become one unknown piece, so such words would all mean the same."""
        for text in texts:
            pieces = self.pieces(text)
            if self.blueprint["unknown"] in pieces or not pieces:
                raise UserError(
                    f"the text encoder {self.source} lacks letters of {text!r}. Put it in English, or train with a "
                    "multilingual one, as in `--model.text_encoder FacebookAI/xlm-roberta-base`."
                )
            if len(pieces) >= MAX_TOKENS - SPECIAL_TOKENS:
                raise UserError(f"{text[:40]!r}... is too long: the limit is about {MAX_TOKENS // 2} words.")


def are_paired(image: ImageEncoder, text: TextEncoder) -> bool:
    """Whether they are the two halves of one SigLIP."""
    kinds = image.model.config.model_type, text.model.config.model_type
    return kinds == (SIGLIP_IMAGE, SIGLIP_TEXT) and Path(image.source).resolve() == Path(text.source).resolve()


def paired_encoders(source: str | None) -> tuple[ImageEncoder, TextEncoder]:
    """Frozen, for use as they are."""
    source = source or SIGLIP
    image = ImageEncoder(source).requires_grad_(False)
    if image.model.config.model_type != SIGLIP_IMAGE:
        raise UserError(f"{source} is no SigLIP of a fixed size. Use one such as {SIGLIP}.")
    return image, TextEncoder(source).requires_grad_(False)
