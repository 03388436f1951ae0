"""Running an elastic job's workers as processes, here and over ssh."""
