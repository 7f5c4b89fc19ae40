"""The pretrained segmenter, and the camera model, which measures motion without training."""
