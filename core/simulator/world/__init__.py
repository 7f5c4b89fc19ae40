"""The simulated world's layout and motion: road, buildings, traffic and weather."""
