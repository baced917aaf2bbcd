"""The stages of a study: segmentation, training and scoring."""
