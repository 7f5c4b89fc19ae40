"""A tiny Qwen3-VL with random weights and a byte tokenizer, which needs no download."""

import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

SPECIAL_TOKENS = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% for c in m.content %}"
    "{{ c.text if c.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def create_byte_tokenizer():
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = hf.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL_TOKENS})
    return tokenizer


def save_tiny_qwen(directory):
    tokenizer = create_byte_tokenizer()
    _, end_id, vision_start_id, vision_end_id, image_id, video_id = tokenizer.convert_tokens_to_ids(
        SPECIAL_TOKENS
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    shared = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.5}
    text = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    vision = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    config = hf.Qwen3VLConfig(
        text_config=shared
        | text
        | {"vocab_size": len(tokenizer), "rope_parameters": rope, "eos_token_id": end_id},
        vision_config=shared | vision,
        tie_word_embeddings=True,  # as in the real 4B model
        vision_start_token_id=vision_start_id,
        vision_end_token_id=vision_end_id,
        image_token_id=image_id,
        video_token_id=video_id,
    )
    torch.manual_seed(0)
    hf.Qwen3VLForConditionalGeneration(config).save_pretrained(directory)
    image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    video_processor = hf.Qwen3VLVideoProcessor()
    hf.Qwen3VLProcessor(
        image_processor, tokenizer, video_processor, chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    return directory
