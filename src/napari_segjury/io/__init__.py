"""Reading and writing images, masks, annotations, slides and tables."""
