"""Reference inference with unmodified transformers, and a tiny SmolVLM."""

import torch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def compute_reference_logits(model, prompt_builder, example):
    """Return the logits of each answer token, using the processor's inputs and the default masks."""
    inputs = prompt_builder.build_model_inputs(
        [prompt_builder.build_task_prompt(example.question, example.task)]
    ).to(model.device)
    response_ids = torch.tensor([prompt_builder.tokenize_reply(example.answer)[:-1]], device=model.device)
    for name, suffix in {
        "input_ids": response_ids,
        "attention_mask": response_ids * 0 + 1,
        "mm_token_type_ids": response_ids * 0,
    }.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], suffix], 1)
    return model(**inputs, logits_to_keep=response_ids.shape[1] + 1, use_cache=False).logits[0].float()


def save_tiny_smolvlm(directory):
    """Save a small, randomly initialised SmolVLM with the pretrained model's processor."""
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(SMOLVLM)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1}
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3})
    config.vision_config.update(sizes | {"num_hidden_layers": 1})
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(directory)
    hf.AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(directory)
    return directory
