"""Global thresholds. Each algorithm maps a histogram to the index of the last bin of the lower class."""
