"""This room holds the clippers, which bound what one example adds to a sum of gradients."""
