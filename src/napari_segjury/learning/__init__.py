"""Models that are fitted to ground truths: a tuned pipeline and two classifiers."""
