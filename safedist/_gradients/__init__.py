"""Turning the losses of all ranks into the update of one process."""
