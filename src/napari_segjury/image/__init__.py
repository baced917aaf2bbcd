"""Image and label types, mask decoding and preprocessing."""
