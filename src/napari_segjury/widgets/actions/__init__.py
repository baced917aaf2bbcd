"""The commands that the buttons of the docks run on a session."""
