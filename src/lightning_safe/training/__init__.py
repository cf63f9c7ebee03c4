"""The checks of learning: NaN, layers that are never trained, and schedules that are never stepped."""
