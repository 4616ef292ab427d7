"""This room records the operators of a traced pass, and runs them again without the trace."""
