"""The NumPy back end: plain MLPs on the CPU, with their derivatives written out."""
