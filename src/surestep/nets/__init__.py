"""Networks behind one seam, and the policy built from them."""
