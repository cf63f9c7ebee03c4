"""The record of a job: its findings, its checkpoints, its times and its ending. Nothing here imports torch."""
