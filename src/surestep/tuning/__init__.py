"""Many runs: which to make, where they run, and how they rank."""
