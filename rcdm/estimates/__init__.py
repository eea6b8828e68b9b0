"""The memory, disk and time that a task will take, from shapes alone."""
