"""The CUDA set-up: facts about it, rules that judge them, the warm-up, and whether a fork is still safe."""
