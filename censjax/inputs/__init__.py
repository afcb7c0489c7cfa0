"""From frames and formulas to checked arrays, with an account of every row."""
