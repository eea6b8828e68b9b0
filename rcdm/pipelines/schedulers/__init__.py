"""diffusers' schedulers as processes, and the scheduler that rcdm fits."""
