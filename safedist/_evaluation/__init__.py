"""Scoring each sample once, on any number of ranks."""
