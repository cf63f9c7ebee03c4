"""Saves a run that has failed, and lets the same job go on by itself."""
