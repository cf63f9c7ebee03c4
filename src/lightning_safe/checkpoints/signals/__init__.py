"""Saves a checkpoint after SIGTERM or the requeue signal of SLURM, at a step that all ranks agree on."""
