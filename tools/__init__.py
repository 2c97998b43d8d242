"""What builds the docs: the generated pages, and the hooks of the site."""
