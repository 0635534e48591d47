"""Small seeded encoder-decoder models, and how to compare our tokens with transformers'."""

import torch
import transformers
from harness import assert_matches

import vkdelegate

WORDS = {"vocab_size": 120, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
BART = WORDS | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "bos_token_id": 0}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "max_position_embeddings": 64}
T5 = WORDS | {"d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 48, "num_layers": 1}
T5 |= {"num_decoder_layers": 2, "initializer_factor": 2.0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
WHISPER = BART | {"num_mel_bins": 16, "max_source_positions": 20, "max_target_positions": 64}
WHISPER |= {"begin_suppress_tokens": None}
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 48, "initializer_range": 0.3}


def seeded(config, **settings):
    """`settings` go to its generation_config."""
    torch.manual_seed(0)
    kinds = "Seq2SeqLM", "SpeechSeq2Seq", "ImageTextToText"
    makers = (getattr(transformers, f"AutoModelFor{kind}") for kind in kinds)
    model = next(each for each in makers if type(config) in each._model_mapping).from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # gains of 1 and biases of 0 would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    vars(model.generation_config).update(settings)
    return model.eval()


def assert_answers_like(model, loaded, inputs, prompt, count, tolerance=1e-4, use_cache=True):
    """Compares the scores of each step too. Returns the tokens."""
    expected = transformers.GenerationMixin.generate(
        model,
        **inputs,
        decoder_input_ids=torch.tensor([prompt]),
        max_new_tokens=count,
        use_cache=use_cache,
        output_scores=True,
        return_dict_in_generate=True,
    )
    tokens = []
    for scores, token in zip(
        expected.scores, vkdelegate.generate(loaded, prompt, count, inputs=inputs)
    ):
        logits = torch.from_numpy(loaded.method("logits")())
        assert torch.equal(logits.isinf(), scores[0].isinf())
        assert_matches(logits.nan_to_num(neginf=0), scores[0].nan_to_num(neginf=0), tolerance)
        tokens.append(token)
    assert prompt + tokens == expected.sequences[0].tolist()
    return tokens
