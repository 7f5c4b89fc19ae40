"""Clips, arrow markers and prompts, shared by interactive queries, training and exports."""
