"""What a run keeps on disk: its folders, its checkpoints and where it resumes."""
