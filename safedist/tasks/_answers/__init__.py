"""What the tasks share in using a trained model: its inputs, video, prediction files and error analysis."""
