"""Many runs at once: sweeps, the search for a power, and their reports."""
