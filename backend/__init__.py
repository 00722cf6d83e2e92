"""From IR to cubins through Triton, and from plans to packages and C."""
