"""From a formula with any markers, and a table or a stream, to the scaled blocks of a censored regression."""
