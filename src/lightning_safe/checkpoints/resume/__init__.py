"""What a resumed run needs beyond Lightning's checkpoint: random state, places in the data, metrics."""
