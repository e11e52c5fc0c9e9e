"""The tasks behind the shipped recipes. They use only safedist's public names."""
