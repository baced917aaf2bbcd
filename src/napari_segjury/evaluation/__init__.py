"""Scoring and visualization of candidates, shared by the API, the commands, the docks and studies."""
