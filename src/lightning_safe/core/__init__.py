"""The blocks that all features share. None of them knows a Trainer."""
