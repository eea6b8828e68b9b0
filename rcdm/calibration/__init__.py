"""The user's own trajectories, the weight of an error, the walk over blocks, and each layer's statistics."""
