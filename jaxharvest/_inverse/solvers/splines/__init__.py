"""The solver for splines, whose pieces are ratios of quadratics and have a closed-form inverse."""
