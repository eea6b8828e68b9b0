"""Tables, pictures and pages. They read only what a run folder stores."""
