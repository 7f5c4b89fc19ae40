"""Tiny language models of each family, and real Radar4D-VLM jobs small enough for tests."""

from contextlib import nullcontext

from support.training import run_jobs_in_process

from dopplerlens.core.jobs.control import run_in_foreground
from dopplerlens.core.jobs.records import LaunchConfig, read_job
from dopplerlens.training.radar4d.preparation import prepare_audit
from dopplerlens.training.starting import Training, prepare_training

FAMILIES = ("qwen2", "phi3", "mistral", "llama", "gemma2")
TINY_RECIPE = {"points": 300, "proposal_width": 4, "proposal_steps": 4, "proposal_batch": 1, "width": 16}
TINY_RECIPE |= {"steps": 6, "batch": 4, "checkpoint_every": 2, "precision": "fp32", "scored": 2}


def save_tiny_language_model(directory, family="llama", **options):
    """Save random weights with a byte-level tokenizer, so that each answer spans several tokens."""
    import torch
    import transformers as hf
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = {symbol: token_id for token_id, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    bos_options = {"bos_token": "<s>", "add_bos_token": True} if family != "qwen2" else {}
    tokenizer = hf.GPT2Tokenizer(vocab=vocabulary, merges=[], **bos_options)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    special_token_ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = hf.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), **sizes, **special_token_ids, **options
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def prepare_tiny_radar4d(project, run, base, processes=1, audit=None, packed=False, **overrides):
    settings = tuple(f"{name}={value}" for name, value in (TINY_RECIPE | {"base": base} | overrides).items())
    training = Training("radar4d", changes=settings, packed=packed)
    launch = LaunchConfig("cpu", processes)
    if audit:
        return prepare_audit(project, training, audit, run, launch)
    return prepare_training(project, training, run, launch)


def run_to_completion(run):
    with run_jobs_in_process() if read_job(run).launch.processes == 1 else nullcontext():
        assert run_in_foreground(run).state == "finished", (run / "log.txt").read_text()
    return run
