"""Reading pipelines, networks and prompts."""
