"""K-Radar, as downloaded."""
