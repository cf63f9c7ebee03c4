"""Runs a failed step again on the CPU: the search over batches, the copy of the model, and the sandbox."""
