"""The steps of an object scan."""
