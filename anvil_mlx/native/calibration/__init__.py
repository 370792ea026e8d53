"""What is measured once on a model: its keys' profile, and what each cache setting loses."""
