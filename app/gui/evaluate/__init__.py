"""Widgets of the Evaluate workspace, built when the workspace is first opened."""
