"""Files: archives of arrays, and the run folder."""
