"""Record formats and launch files for the supported trainers.

LLaMA-Factory takes ShareGPT records, registered in dataset_info.json. ms-swift takes message records, and
reads its image limits from the environment. qwen-vl-finetune, in the Qwen3-VL repository, takes conversation
records, registered in Python. TRL gets prompt and completion records, since with messages it would also train
on the prompt.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dopplerlens.core.questions.clip import CLIP_FRAMES
from dopplerlens.core.questions.prompts import QuestionAnswerPair

CELL_PX = 32  # one Qwen3-VL token; its processor does not resize images in multiples of this
BASE_MODEL = "Qwen/Qwen3-VL-4B-Instruct"
MIN_PIXELS = 4 * CELL_PX**2
_TEXT_TOKENS = 512  # an upper bound on a question and its answer
Record = dict[str, Any]

# Every trainer passes these on to transformers' TrainingArguments. They are a starting point for LoRA.
_TRAINING_ARGUMENTS = {
    "output_dir": "output",
    "num_train_epochs": 1,
    "learning_rate": 0.0001,
    "lr_scheduler_type": "cosine",
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_accumulation_steps": 16,
    "gradient_checkpointing": True,
    "bf16": True,
    "logging_steps": 10,
    "report_to": "none",
}

_SHAREGPT_LAYOUT = {
    "formatting": "sharegpt",
    "columns": {"messages": "messages", "images": "images"},
    "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"},
}

_QWEN_VL_SCRIPT = '''"""Register this directory with qwen-vl-finetune and run it. train.sh starts this."""

import os
import sys
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
CHECKOUT = Path(os.environ["QWEN_VL_FINETUNE"])
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "qwenvl" / "train")]

if __name__ == "__main__":
    from qwenvl.data import data_dict
    from train_qwen import train

    for records in DIRECTORY.glob("*.jsonl"):
        paths = {"annotation_path": str(records), "data_path": str(DIRECTORY)}
        data_dict[f"dopplerlens_{records.stem}"] = paths
    train()
'''
_QWEN_VL_PREAMBLE = """: "${QWEN_VL_FINETUNE:?Set it to the path of qwen-vl-finetune in a Qwen3-VL checkout.}"
QWEN_VL_FINETUNE=$(cd "$QWEN_VL_FINETUNE" && pwd)
export QWEN_VL_FINETUNE
"""

_TRL_SCRIPT = '''"""Tune a vision-language model on this directory with TRL. Start it through train.sh."""

from pathlib import Path

from datasets import Image, Sequence, load_dataset
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config

DIRECTORY = Path(__file__).resolve().parent


def load_split(split):
    """TRL takes decoded images. The cast decodes each one when its record is read."""
    records = load_dataset("json", data_files=str(DIRECTORY / f"{split}.jsonl"), split="train")
    records = records.map(lambda record: {"images": [str(DIRECTORY / name) for name in record["images"]]})
    return records.cast_column("images", Sequence(Image()))


if __name__ == "__main__":
    settings, model = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config()
    settings.model_init_kwargs = {"dtype": "bfloat16" if settings.bf16 else "float32"}
    trainer = SFTTrainer(
        model.model_name_or_path,
        settings,
        train_dataset=load_split("train"),
        eval_dataset=None if settings.eval_strategy == "no" else load_split("val"),
        peft_config=get_peft_config(model),
    )
    trainer.train()
    trainer.save_model()
'''


class TrainerDataInfo(NamedTuple):
    splits: tuple[str, ...]  # those that have records
    max_pixels: int  # of the largest image

    @property
    def max_tokens(self) -> int:
        """A sequence length that truncates no record, even with twice Qwen3-VL's image tokens."""
        return 2 * CLIP_FRAMES * self.max_pixels // CELL_PX**2 + _TEXT_TOKENS


class TrainerFormat(NamedTuple):
    build_record: Callable[[QuestionAnswerPair, Sequence[str]], Record]  # from a question and image paths
    build_files: Callable[[TrainerDataInfo], dict[str, str]]  # returns each file's content by filename


def get_records_filename(split: str) -> str:
    return f"{split}.jsonl"


def add_image_tags(pair: QuestionAnswerPair, images: Sequence[str]) -> str:
    return "<image>" * len(images) + pair.question


def build_messages_record(pair: QuestionAnswerPair, images: Sequence[str]) -> Record:
    question = {"role": "user", "content": add_image_tags(pair, images)}
    return {"messages": [question, {"role": "assistant", "content": pair.answer}], "images": images}


def get_training_arguments(*, has_validation: bool) -> dict[str, object]:
    return _TRAINING_ARGUMENTS | {
        "eval_strategy": "epoch" if has_validation else "no",
        "save_strategy": "epoch",
    }


def format_yaml(settings: Mapping[str, object]) -> str:
    return "".join(f"{name}: {json.dumps(value)}\n" for name, value in settings.items())


def format_cli_options(settings: Mapping[str, object]) -> str:
    return "".join(f" \\\n    --{name} {value}" for name, value in settings.items())


def build_launch_script(command: str, preamble: str = "") -> str:
    """Return the text of train.sh, which runs `command` in its own directory so relative paths resolve."""
    return f"""#!/bin/sh
# Run `sh train.sh` from anywhere. Further arguments go to the trainer.
set -eu
{preamble}cd "$(dirname "$0")"
exec {command} "$@"
"""


def _build_llamafactory_files(data_info: TrainerDataInfo) -> dict[str, str]:
    datasets = {
        f"dopplerlens_{split}": {"file_name": get_records_filename(split), **_SHAREGPT_LAYOUT}
        for split in data_info.splits
    }
    has_validation = "val" in data_info.splits
    settings = {
        "model_name_or_path": BASE_MODEL,
        "template": "qwen3_vl_nothink",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "lora",
        "dataset_dir": ".",
        "dataset": "dopplerlens_train",
        **({"eval_dataset": "dopplerlens_val"} if has_validation else {}),
        "image_max_pixels": data_info.max_pixels,
        "cutoff_len": data_info.max_tokens,
        "train_on_prompt": False,
    }
    return {
        "dataset_info.json": json.dumps(datasets, indent=2) + "\n",
        "train.yaml": format_yaml(settings | get_training_arguments(has_validation=has_validation)),
        "train.sh": build_launch_script("llamafactory-cli train train.yaml"),
    }


LLAMAFACTORY_TRAINER = TrainerFormat(build_messages_record, _build_llamafactory_files)


def _build_ms_swift_files(data_info: TrainerDataInfo) -> dict[str, str]:
    has_validation = "val" in data_info.splits
    settings = {
        "model": BASE_MODEL,
        "use_hf": True,
        "dataset": get_records_filename("train"),
        **({"val_dataset": get_records_filename("val")} if has_validation else {}),
        "split_dataset_ratio": 0,  # its random split would put one scene in both train and val
        "max_length": data_info.max_tokens,
        "loss_scale": "default",  # answers only
        "strict": True,  # a record that fails to load stops the run, rather than being skipped
    }
    options = format_cli_options(settings | get_training_arguments(has_validation=has_validation))
    limits = f"IMAGE_MAX_TOKEN_NUM={data_info.max_pixels // CELL_PX**2} MAX_PIXELS={data_info.max_pixels}"
    return {"train.sh": build_launch_script(f"swift sft{options}", f"export ROOT_IMAGE_DIR=. {limits}\n")}


def _build_qwen_vl_record(pair: QuestionAnswerPair, images: Sequence[str]) -> Record:
    question = {"from": "human", "value": add_image_tags(pair, images)}
    return {"image": images, "conversations": [question, {"from": "gpt", "value": pair.answer}]}


def _build_qwen_vl_files(data_info: TrainerDataInfo) -> dict[str, str]:
    settings = {
        "model_name_or_path": BASE_MODEL,
        "dataset_use": "dopplerlens_train",
        "lora_enable": True,
        "min_pixels": MIN_PIXELS,
        "max_pixels": data_info.max_pixels,
        "model_max_length": data_info.max_tokens,
        # With LoRA, Trainer enables this search, which fails under reentrant gradient checkpointing.
        "ddp_find_unused_parameters": False,
    }
    # qwen-vl-finetune has no evaluation step.
    options = format_cli_options(settings | get_training_arguments(has_validation=False))
    command = f'torchrun --standalone --nproc_per_node "${{NPROC_PER_NODE:-gpu}}" train.py{options}'
    return {"train.py": _QWEN_VL_SCRIPT, "train.sh": build_launch_script(command, _QWEN_VL_PREAMBLE)}


QWEN_VL_FINETUNE_TRAINER = TrainerFormat(_build_qwen_vl_record, _build_qwen_vl_files)


def _build_trl_record(pair: QuestionAnswerPair, images: Sequence[str]) -> Record:
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": pair.question}]
    return {
        "prompt": [{"role": "user", "content": content}],
        "completion": [{"role": "assistant", "content": [{"type": "text", "text": pair.answer}]}],
        "images": images,
    }


def _build_trl_files(data_info: TrainerDataInfo) -> dict[str, str]:
    settings = {
        "model_name_or_path": BASE_MODEL,
        "use_peft": True,
        "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "max_length": None,
        "completion_only_loss": True,
    }
    return {
        "train.py": _TRL_SCRIPT,
        "train.yaml": format_yaml(
            settings | get_training_arguments(has_validation="val" in data_info.splits)
        ),
        "train.sh": build_launch_script("accelerate launch train.py --config train.yaml"),
    }


TRL_TRAINER = TrainerFormat(_build_trl_record, _build_trl_files)
MS_SWIFT_TRAINER = TrainerFormat(build_messages_record, _build_ms_swift_files)
