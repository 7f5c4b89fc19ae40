"""Radar4D-VLM: proposals, 69 radar tokens, direct heads and a frozen language model."""
