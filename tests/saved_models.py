"""Tiny seeded models in folders, as `save_pretrained` writes them."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if not message.content %}{{ raise_exception("A message is empty.") }}{% endif %}
{{ message.role[0] }}:{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


def byte_tokenizer(**options):
    """One token for each byte, so that a character may take several."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", **options
    )


def text_config(kind, **options):
    tokens = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(**LAYERS | tokens | {"max_position_embeddings": 96} | options)


def save(folder, kind, config, *processors, **generation):
    torch.manual_seed(0)
    model = kind(config).eval()
    if generation:
        model.generation_config.update(**generation)
    for part in (model, *processors):
        part.save_pretrained(folder)
    return model


def save_bert(folder, kind=transformers.BertForSequenceClassification, **options):
    tokenizer = byte_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    return save(folder, kind, text_config(transformers.BertConfig, **options), tokenizer)


def save_llama(folder, **generation):
    config = text_config(transformers.LlamaConfig, hidden_size=16, intermediate_size=16)
    tokenizer = byte_tokenizer(chat_template=TEMPLATE)
    return save(folder, transformers.LlamaForCausalLM, config, tokenizer, **generation)


def save_vit(folder):
    config = transformers.ViTConfig(**LAYERS, image_size=32, patch_size=8, num_labels=5)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return save(folder, transformers.ViTForImageClassification, config, processor)


def save_t5(folder):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        **sizes, vocab_size=259, eos_token_id=2, decoder_start_token_id=0, initializer_factor=3.0
    )
    return save(folder, transformers.T5ForConditionalGeneration, config, byte_tokenizer())


def save_llava(folder):
    config = transformers.LlavaConfig(
        text_config=text_config(transformers.LlamaConfig, vocab_size=260),
        vision_config=transformers.CLIPVisionConfig(**LAYERS, image_size=16, patch_size=8),
        image_token_index=259,
        vision_feature_layer=-1,
        initializer_range=0.3,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=16, crop_size=16),
        byte_tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}{% for p in m.content %}"
        "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}/{% endfor %}",
    )
    return save(folder, transformers.LlavaForConditionalGeneration, config, processor)


def save_yolos(folder):
    config = transformers.YolosConfig(
        **LAYERS, image_size=[32, 32], patch_size=8, num_detection_tokens=4, num_labels=3
    )
    processor = transformers.YolosImageProcessorPil(size={"height": 32, "width": 32})
    return save(folder, transformers.YolosForObjectDetection, config, processor)


def save_detr(folder):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_indices=[1]
    )
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=4,
        num_labels=3,
        init_std=0.3,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in _DETR.items()},
    )
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    return save(folder, transformers.DetrForObjectDetection, config, processor)


_DETR = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
