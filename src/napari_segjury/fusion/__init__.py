"""Label fusion: majority vote, STAPLE and voter selection."""
