"""From files to checked examples."""
