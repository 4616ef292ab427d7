"""`truetune audit`: canaries, and a lower bound on epsilon."""
