"""What a private run adds to training: its census, plan, step, accountant and history."""
