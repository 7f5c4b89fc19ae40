"""Qwen3-VL-4B's architecture with random weights, for measuring speed and memory without a download."""

import torch
import transformers as hf
from support.tiny_qwen import CHAT_TEMPLATE, SPECIAL_TOKENS, create_byte_tokenizer

SIZES = {
    "4b": {
        "text": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
        | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936},
        "vision": {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
        | {"deepstack_visual_indexes": [5, 11, 17]},
    },
    "tiny": {
        "text": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1024},
        "vision": {"hidden_size": 32, "intermediate_size": 64, "depth": 2, "num_heads": 2}
        | {"deepstack_visual_indexes": [0]},
    },
}


def save_random_qwen(directory, size, texts, device):
    """Save a bf16 model whose tokenizer has a token for each word of `texts` and, like Qwen's, each digit."""
    texts = [*texts, "user", "assistant", "moving", "Moving", "stationary", "Stationary"]
    tokenizer = create_byte_tokenizer().train_new_from_iterator(texts, 1000, show_progress=False)
    _, end_id, vision_start_id, vision_end_id, image_id, video_id = tokenizer.convert_tokens_to_ids(
        SPECIAL_TOKENS
    )
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    text = SIZES[size]["text"]
    vision = SIZES[size]["vision"]
    config = hf.Qwen3VLConfig(
        text_config=text | {"head_dim": 128, "rope_parameters": rope, "eos_token_id": end_id},
        vision_config=vision | {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 2304},
        tie_word_embeddings=True,
        vision_start_token_id=vision_start_id,
        vision_end_token_id=vision_end_id,
        image_token_id=image_id,
        video_token_id=video_id,
    )
    torch.manual_seed(0)
    with device:
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    image_processor = hf.Qwen2VLImageProcessor(patch_size=16)
    video_processor = hf.Qwen3VLVideoProcessor()
    hf.Qwen3VLProcessor(
        image_processor, tokenizer, video_processor, chat_template=CHAT_TEMPLATE
    ).save_pretrained(directory)
    return model.num_parameters()
