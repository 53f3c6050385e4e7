"""Episodes of several turns: environments, tools, and the endpoint that agents call."""
