"""Making environments, and holding them to the Gymnasium contract."""
