"""Finding the causes of faults."""
