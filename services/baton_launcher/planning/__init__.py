"""What a run would do before it starts: where its roles go, and whether they fit."""
