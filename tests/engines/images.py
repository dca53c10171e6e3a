"""Tiny vision towers and processors for Gemma 3 and 4, whose image tokens attend to each other both ways."""

import re

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from PIL import Image

SIDE, PATCH = 20, 4  # Gemma 3 makes 25 tokens of an image, and Gemma 4 makes 64.
# SGLang looks for Gemma 4's by these spellings.
_SPECIAL = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_SPECIAL |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_WORDS = [*("\n" * count for count in range(1, 5)), *_SPECIAL.values(), "<|video|>"]
RESERVED = len(_WORDS)  # The last words of the vocabulary.
_TOWER_NAME = "vision_tower.vision_model."
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}


def _ids(vocabulary):
    return {name: vocabulary - len(_SPECIAL) - 1 + i for i, name in enumerate((*_SPECIAL, "video_token"))}


def gemma3(text):
    ids = _ids(text.vocab_size)
    return transformers.Gemma3Config(
        text_config=text,
        vision_config=transformers.SiglipVisionConfig(
            **_TOWER, image_size=SIDE, patch_size=PATCH, vision_use_head=False
        ),
        mm_tokens_per_image=(SIDE // PATCH) ** 2,
        **{f"{name}_index": ids[name] for name in ("boi_token", "eoi_token", "image_token")},
    )


def gemma4(text):
    ids = _ids(text.vocab_size)
    text.use_bidirectional_attention = "vision"
    vision = transformers.Gemma4VisionConfig(
        **_TOWER, num_key_value_heads=1, patch_size=PATCH, position_embedding_size=64, default_output_length=70
    )
    return transformers.Gemma4Config(
        text_config=text,
        vision_config=vision,
        eoa_token_index=ids.pop("eoa_token"),
        **{f"{name}_id": value for name, value in ids.items()},
    )


def marker(config):
    """The token that stands for an image in a request."""
    return config.boi_token_index if config.model_type == "gemma3" else config.image_token_id


def processor(config):
    words = [*(f"w{i}" for i in range(config.text_config.vocab_size - RESERVED)), *_WORDS]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="w0"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="w0", extra_special_tokens=dict(_SPECIAL)
    )
    if config.model_type == "gemma3":
        pixels = transformers.Gemma3ImageProcessor(size={"height": SIDE, "width": SIDE})
        return transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=config.mm_tokens_per_image)
    return transformers.Gemma4Processor(
        feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
        image_processor=transformers.Gemma4ImageProcessor(patch_size=PATCH, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=transformers.Gemma4VideoProcessor(patch_size=PATCH),
        image_seq_length=70,
    )


def mute_reserved(model):
    """So that it never says those words, which transformers would take for the places of images."""
    model.get_input_embeddings().weight.data[-RESERVED:] = 0  # They are tied to the head.


def complete(config, folder):
    """Adds the processor to a saved model, and names Gemma 3's tower as its published checkpoints do."""
    processor(config).save_pretrained(folder)
    if config.model_type == "gemma3":
        weights = safetensors.torch.load_file(path := folder / "model.safetensors")
        named = {re.sub(r"vision_tower\.(vision_model\.)?", _TOWER_NAME, name): x for name, x in weights.items()}
        safetensors.torch.save_file(named, path)


def draw(rng):
    return Image.fromarray(np.frombuffer(rng.randbytes(SIDE * SIDE * 3), np.uint8).reshape(SIDE, SIDE, 3))


def model_inputs(model, ids, pictures):
    """What transformers' model takes beside `ids`, in which each image has all its tokens."""
    if not pictures:
        return {}
    config = model.config
    inputs = processor(config).image_processor(pictures, return_tensors="pt").to(ids.device)
    kinds = (ids == config.image_token_id).int()
    if config.model_type == "gemma3":
        return {"pixel_values": inputs.pixel_values, "token_type_ids": kinds}
    given = {name: inputs[name] for name in ("pixel_values", "image_position_ids")} | {"mm_token_type_ids": kinds}
    if not hasattr(transformers.models.gemma4.modeling_gemma4, "create_masks_for_vision_model"):
        given["attention_mask"] = _gemma4_masks(kinds[0].bool(), config.text_config.sliding_window, model.dtype)
    return given


def _gemma4_masks(in_image, window, dtype):
    """Those of newer transformers. In 5.12 an image's tokens see each other in full layers too, and past the window."""
    places, runs = torch.arange(len(in_image), device=in_image.device), (~in_image).cumsum(0)
    back = places[:, None] - places
    same_image = in_image[:, None] & in_image & (runs[:, None] == runs)
    seen = {"full_attention": back >= 0, "sliding_attention": ((back >= 0) | same_image) & (back < window)}
    return {kind: torch.where(each, 0, -torch.inf).to(dtype)[None, None] for kind, each in seen.items()}
