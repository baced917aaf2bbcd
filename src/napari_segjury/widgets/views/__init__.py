"""The sections that the docks are assembled from. Each is a view of the same session."""
