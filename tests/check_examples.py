"""Runs the examples as a user would. They are slow and download, so only `make examples` does."""

import json
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_ranking_finds_the_closest_sentence():
    lines = run("rank_sentences.py", "a cheap lunch", "The server is down.", "Soup is two euros.")
    assert lines.splitlines()[1].endswith("Soup is two euros.")


def small_pipeline(folder, prediction_type):
    letters = [letter + end for letter in ascii_lowercase for end in ("", "</w>")]
    words = ["<|startoftext|>", *letters, "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    text = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=len(words) - 1,
    )
    shared = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.StableDiffusionPipeline(
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=16),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            attention_head_dim=2,
            cross_attention_dim=text.hidden_size,
            **shared,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            **shared,
        ),
        scheduler=diffusers.DDIMScheduler(
            prediction_type=prediction_type, clip_sample=False, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


@pytest.mark.parametrize(
    ("prediction_type", "precision", "levels"),
    [("epsilon", "fp32", 1), ("v_prediction", "fp16", 3)],
)
def test_the_picture_matches_diffusers(prediction_type, precision, levels, tmp_path):
    pipeline, picture = small_pipeline(tmp_path, prediction_type), tmp_path / "picture.png"
    pipeline.save_pretrained(tmp_path / "model")
    generator = torch.Generator().manual_seed(0)
    (expected,) = pipeline("a lighthouse", num_inference_steps=4, generator=generator).images
    options = "--steps", 4, "--precision", precision, "-o", picture
    run("diffusion.py", tmp_path / "model", "a lighthouse", *options)
    with Image.open(picture) as found:
        np.testing.assert_allclose(np.array(found, int), np.array(expected, int), 0, levels)
    assert np.array(expected).std() > 10
