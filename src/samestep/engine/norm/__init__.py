"""BatchNorm: the groups of the plan, and the stop for a step that is cut without any."""
