"""Named, versioned baselines, and the captures that wait to be accepted."""
