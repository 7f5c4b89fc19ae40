"""Radar peaks, Doppler unwrapping, tracking and proposal association."""
