"""The settings files and flag names of other programs, translated to surestep's."""
