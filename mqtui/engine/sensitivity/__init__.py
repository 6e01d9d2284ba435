"""What each scheme costs each module in accuracy: the measurements behind `fit`."""
