"""What depth and segmentation share: both predict a map with a value for each pixel of an image."""
