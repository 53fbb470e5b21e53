"""Point clouds. A batch of them is one tensor, (clouds, points, channels), in which the padding is NaN."""
