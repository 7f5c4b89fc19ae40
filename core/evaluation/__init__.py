"""Evaluation of a model on held-out questions, with trivial baselines for comparison."""
