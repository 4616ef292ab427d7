"""The processes of one job: starting them, and what they say to each other. It knows no model."""
