"""What the mixin adds for the trainers of TRL. Nothing here imports TRL."""
