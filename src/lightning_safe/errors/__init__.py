"""Finds the cause of an error: from the values in its traceback in a run, and from its text in a log."""
