"""The masked dense matcher: `model.py` holds it, and each of its three stages has a file."""
