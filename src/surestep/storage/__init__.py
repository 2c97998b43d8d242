"""What surestep keeps on disk: archives of arrays, run folders, metrics and sweep states."""
