"""`truetune.Trainer`: the calls of Hugging Face's and TRL's trainers, on truetune's loop."""
