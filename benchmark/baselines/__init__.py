"""Other implementations to measure ours against, and the data to time them on."""
