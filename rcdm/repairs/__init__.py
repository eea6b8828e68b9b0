"""What a part of a repair is, fitting and judging a repair, and its file."""
