"""DETR and SAM 2 with random weights, which need no download, and their plain transformers calls."""

import torch
import transformers as hf

from dopplerlens.core.masks.cache import SegmenterModels

SAM_SIDE_PX = 256


def save_full_size_segmenter(directory):
    """Save models with the architectures of DETR ResNet-50 and SAM 2.1 tiny, transformers' defaults."""
    torch.manual_seed(0)
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), id2label={0: "car"})
    hf.DetrForObjectDetection(config).save_pretrained(directory / "detector")
    hf.DetrImageProcessor().save_pretrained(directory / "detector")
    hf.Sam2Model(hf.Sam2Config()).save_pretrained(directory / "sam")
    hf.Sam2ImageProcessor().save_pretrained(directory / "sam")
    return SegmenterModels(str(directory / "detector"), str(directory / "sam"))


def save_tiny_segmenter(directory):
    """Save both models in `directory`. The detector calls every query a car."""
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_features=["stage4"]
    )
    layers = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    detector = hf.DetrForObjectDetection(
        hf.DetrConfig(
            backbone_config=backbone,
            d_model=32,
            num_queries=4,
            init_std=0.3,
            id2label={0: "car", 1: "kite"},
            **{f"{part}_{name}": value for part in ("encoder", "decoder") for name, value in layers.items()},
        )
    )
    with torch.no_grad():
        detector.class_labels_classifier.bias[0] = 20
        for name, buffer in detector.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer.uniform_(0.5, 1.5)
    detector.save_pretrained(directory / "detector")
    hf.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160}).save_pretrained(
        directory / "detector"
    )

    channels = [8, 16, 32, 64]
    hiera = hf.Sam2HieraDetConfig(
        hidden_size=8,
        blocks_per_stage=[1, 1, 2, 1],
        embed_dim_per_stage=channels,
        global_attention_blocks=[3],
    )
    vision = hf.Sam2VisionConfig(
        backbone_config=hiera,
        backbone_channel_list=channels[::-1],
        backbone_feature_sizes=[[SAM_SIDE_PX // stride] * 2 for stride in (4, 8, 16)],
        fpn_hidden_size=32,
    )
    config = hf.Sam2Config(
        vision_config=vision,
        prompt_encoder_config=hf.Sam2PromptEncoderConfig(hidden_size=32, image_size=SAM_SIDE_PX),
        mask_decoder_config=hf.Sam2MaskDecoderConfig(hidden_size=32, mlp_dim=32, num_attention_heads=2),
        initializer_range=0.3,
    )
    hf.Sam2Model(config).save_pretrained(directory / "sam")
    hf.Sam2ImageProcessor(size={"height": SAM_SIDE_PX, "width": SAM_SIDE_PX}).save_pretrained(
        directory / "sam"
    )
    return SegmenterModels(str(directory / "detector"), str(directory / "sam"))


class PlainSegmenter:
    """The documented transformers calls of the two models, with one SAM pass for all boxes of an image."""

    def __init__(self, models, device):
        self.device = device
        self.detector_processor = hf.AutoImageProcessor.from_pretrained(models.detector)
        self.detector = hf.AutoModelForObjectDetection.from_pretrained(models.detector).to(device)
        self.sam_processor = hf.Sam2Processor(hf.Sam2ImageProcessor.from_pretrained(models.segmenter))
        self.sam = hf.Sam2Model.from_pretrained(models.segmenter).to(device)

    @torch.inference_mode()
    def detect_boxes(self, image):
        outputs = self.detector(**self.detector_processor(images=image, return_tensors="pt").to(self.device))
        return self.detector_processor.post_process_object_detection(outputs, 0.4, [image.shape[:2]])[0]

    @torch.inference_mode()
    def predict_masks(self, image, boxes_px):
        """Return the (boxes, height, width) masks."""
        inputs = self.sam_processor(images=image, input_boxes=[boxes_px.tolist()], return_tensors="pt")
        outputs = self.sam(**inputs.to(self.device), multimask_output=False)
        return (
            self.sam_processor.post_process_masks(outputs.pred_masks, inputs["original_sizes"])[0][:, 0]
            .cpu()
            .numpy()
        )
