"""A controller or a repair, inside a pipeline that its user goes on calling."""
