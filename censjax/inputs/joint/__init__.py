"""From a formula with any markers, and a frame, to a sample of the joint model."""
