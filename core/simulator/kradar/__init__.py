"""Sequences with K-Radar's sensors, from synthetic traffic or along K-Radar's annotated tracks."""
