"""What models read: point-in-time history, encoders, and the leak screen."""
