"""Finds the loops in a traced graph, moves work out of them, and differentiates them."""
