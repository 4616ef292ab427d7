"""The page that shows how a run went. It needs only the standard library."""
