"""Giving each rank its part of the batches that one process would see."""
