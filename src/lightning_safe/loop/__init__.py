"""The adapter for a loop that the program has written itself, in plain torch or on Fabric. It imports no Lightning."""
