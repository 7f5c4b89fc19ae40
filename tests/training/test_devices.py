"""CUDA code paths. Tests that need a GPU are skipped without one; the others run on the CPU."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from peft import LoraConfig, get_peft_model
from support.data import load_labelled_frame
from support.device_comparison import MODEL_KINDS, compare_with_cpu
from support.star import compute_reference_logits

from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.prompts import TASKS, PromptConfig
from dopplerlens.core.utils.errors import ModelError
from dopplerlens.training.checkpoints import restore_checkpoint, save_checkpoint
from dopplerlens.training.radar4d.proposals.detector import (
    DetectorConfig,
    ProposalNetwork,
    load_detector,
    save_detector,
)
from dopplerlens.training.star.examples import TrainingExample
from dopplerlens.training.star.inference import PrefixTreeModel
from dopplerlens.training.star.model import fuse_layers, load_processor, load_weights
from dopplerlens.training.star.prompts import PromptBuilder
from dopplerlens.training.star.tree import (
    PrefixTree,
    build_attention_plan,
    build_bias,
    compute_chain_attention,
    compute_masked_attention,
)
from dopplerlens.training.weights import translate_load_errors

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def create_random_tree(seed, prefix_length=0):
    rng = np.random.default_rng(seed)
    tree = PrefixTree(-1, None)
    for _ in range(12):
        tree.add_path([0] * prefix_length + rng.integers(3, size=rng.integers(1, 9)).tolist())
    return tree


def create_questions(project):
    frames = [load_labelled_frame(project, index) for index in (3, 3, 2)]
    pixels = [(200, 100), (60, 120), (10, 90)]
    return [
        question_at(frame.scene_data, frame.frame.id, frame.shot, *pixel, "ground")
        for frame, pixel in zip(frames, pixels, strict=True)
    ]


class CpuGraphs:
    """Call the function instead of replaying it, so that the padded passes run on the CPU."""

    def run_graph(self, function, *inputs, key=None):
        return function(*inputs)

    def clear_graphs(self):
        pass


@pytest.mark.parametrize("seed", range(5))
def test_chains_select_the_keys_of_the_dense_mask(seed):
    tree = create_random_tree(seed)
    chains = build_attention_plan(tree, has_flash_attention=True)
    actual = np.zeros((len(tree),) * 2, bool)
    for (start, stop), (key_start, key_stop) in zip(
        pairwise(chains.query_offsets), pairwise(chains.key_offsets), strict=True
    ):
        for node in range(start, stop):  # the causal mask is aligned to the last key
            actual[node, chains.key_nodes[key_start : key_stop - (stop - 1 - node)]] = True
    assert (actual == tree.build_mask()).all()


def test_many_short_branches_on_a_long_prefix_use_the_mask():
    tree = PrefixTree(-1, None)
    for token in range(40):
        tree.add_path([0] * 200 + [token])
    assert build_attention_plan(tree, has_flash_attention=True).shape == (240, 240)


def test_the_flash_attention_operator_accepts_our_arguments():
    tree = create_random_tree(0)
    module = type("Attention", (), {"scaling": 0.25})
    chains = send_to_device(build_attention_plan(tree, has_flash_attention=True), "meta")
    query, key = (
        torch.empty(1, heads, len(tree), 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2)
    )
    assert compute_chain_attention(chains, module, query, key, key).shape == (1, len(tree), 4, 16)


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=requires_cuda)])
def test_graphed_passes_match_unpadded_passes(project, tiny_model, device):
    prompt_builder = PromptBuilder(load_processor(str(tiny_model)), PromptConfig(3))
    unpadded, graphed = (
        PrefixTreeModel("m", load_weights(str(tiny_model), model_device, torch.float32), prompt_builder, None)
        for model_device in (CPU, device)
    )
    if device == CPU:
        graphed._decoder._image_graphs = graphed._decoder._decoder_graphs = CpuGraphs()
    questions = create_questions(project)
    with torch.backends.cudnn.flags(allow_tf32=False):
        for actual, expected in zip(graphed.answer(questions), unpadded.answer(questions), strict=True):
            assert actual.exchanges == expected.exchanges
            assert actual.moving_probability == pytest.approx(expected.moving_probability, abs=2e-3)


@requires_cuda
def test_flash_attention_gives_the_output_and_gradients_of_the_mask():
    tree = create_random_tree(0, prefix_length=150)
    module = type("Attention", (), {"scaling": 0.125})
    inputs = [torch.randn(1, heads, len(tree), 64, device=CUDA, requires_grad=True) for heads in (4, 2, 2)]
    bias = build_bias(torch.from_numpy(tree.build_mask()).to(CUDA), torch.float32)
    chains = send_to_device(build_attention_plan(tree, has_flash_attention=True), CUDA)
    outputs = (
        compute_masked_attention(bias, module, *inputs),
        compute_chain_attention(chains, module, *(tensor.bfloat16() for tensor in inputs)).float(),
    )
    weights = torch.randn_like(outputs[0])
    expected, actual = ([output, *torch.autograd.grad(output, inputs, weights)] for output in outputs)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 0.02 * expected_tensor.norm()


@requires_cuda
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_a_model_trains_resumes_and_answers_on_cuda(project, tmp_path, kind):
    differences = compare_with_cpu(project, kind, tmp_path, "cuda")
    assert max(differences[f"{precision}_loss"] for precision in ("fp32", "bf16", "fp16")) < 0.1
    assert differences["resumed_weights"] < 0.02 and differences["outputs"] < 0.1


def test_fused_lora_layers_give_pefts_logits_and_gradients(project, tiny_model):
    prompt_builder = PromptBuilder(load_processor(str(tiny_model)), PromptConfig())
    results = []
    for is_fused in (False, True):
        torch.manual_seed(0)
        model = load_weights(str(tiny_model), CPU)
        get_peft_model(
            model, LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
        )
        if is_fused:
            fuse_layers(model)
        logits = compute_reference_logits(
            model, prompt_builder, TrainingExample(create_questions(project)[0], TASKS[0], "moving")
        )
        logits.square().mean().backward()
        gradients = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
        results.append((logits.detach(), torch.cat(gradients)))
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_a_small_adapter_update_survives_loading_in_bf16(tiny_model, tmp_path):
    adapted = get_peft_model(load_weights(str(tiny_model), CPU), LoraConfig(r=1, target_modules=["q_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora" in name:
            weight.data.fill_(0.003)
    adapted.save_pretrained(tmp_path)
    layer = load_weights(str(tmp_path), CPU, torch.bfloat16).get_decoder().layers[0].self_attn.q_proj
    base_weight = (
        load_weights(str(tiny_model), CPU, torch.bfloat16).get_decoder().layers[0].self_attn.q_proj.weight
    )
    layer.weight.data -= base_weight  # leaves only the adapter update
    expected = 32 * 0.003**2 * 8  # 32 inputs of 1, and lora_alpha / r = 8
    assert layer(torch.ones(1, 32, dtype=torch.bfloat16))[0].tolist() == pytest.approx(
        [expected] * 32, rel=0.02
    )


def test_a_checkpoint_restores_the_loss_scale(tmp_path):
    network = torch.nn.Linear(2, 2)
    optimiser = torch.optim.AdamW(network.parameters())
    scaler = torch.GradScaler("cpu", init_scale=64.0)
    scaler.scale(network(torch.ones(2)).sum()).backward()
    scaler.step(optimiser)
    scaler.update()
    save_checkpoint(tmp_path, network, optimiser, scaler, {}, 1)
    restore_checkpoint(tmp_path, network, optimiser, restored := torch.GradScaler("cpu"), {})
    assert (restored.get_scale(), restored.state_dict()["_growth_tracker"]) == (64, 1)


def test_a_cuda_error_is_not_reported_as_a_damaged_model(tmp_path, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    save_detector(
        path := tmp_path / "detector.safetensors", ProposalNetwork(4).state_dict(), DetectorConfig(4)
    )
    monkeypatch.setattr(torch.nn.Module, "to", raise_cuda_error)
    with pytest.raises(RuntimeError, match="no kernel image"):
        load_detector(path, CUDA)
    with pytest.raises(RuntimeError, match="no kernel image"), translate_load_errors("model"):
        raise_cuda_error()
    save_detector(path, ProposalNetwork(4).state_dict(), DetectorConfig(8))
    with pytest.raises(ModelError, match="is not a proposal network"):
        load_detector(path, CUDA)
