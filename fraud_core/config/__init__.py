"""The dataset file. Each module defines one section of its flat options."""
