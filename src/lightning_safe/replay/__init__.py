"""Runs a step again on the CPU, in a sandbox where it can change nothing."""
