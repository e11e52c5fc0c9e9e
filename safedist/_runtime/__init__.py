"""Ranks, groups, signals and the watchdog."""
