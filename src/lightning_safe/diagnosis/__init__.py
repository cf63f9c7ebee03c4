"""Finds the cause of an error: from its text, from the values in its traceback, and by a replay on the CPU."""
