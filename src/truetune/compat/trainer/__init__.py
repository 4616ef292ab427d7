"""`truetune.Trainer` takes the calls of Hugging Face's and TRL's trainers to truetune's loop."""
