"""Studies: cross-validated comparison of methods on annotated images, with a recipe and a report."""
